// Runs before the first paint: it sets the theme, and puts the key that only reads in the address bar in place of the token.
{
  const address = new URL(location);
  const { readKey } = document.documentElement.dataset;
  localStorage.setItem("key", readKey);
  if (address.searchParams.has("token")) {
    localStorage.setItem("token", address.searchParams.get("token"));
    address.searchParams.delete("token");
    address.searchParams.set("key", readKey);
    history.replaceState(null, "", address);
  }
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
}

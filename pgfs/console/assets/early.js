// Runs before the first paint: sets the theme, and replaces the token in the address bar with the read-only key.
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

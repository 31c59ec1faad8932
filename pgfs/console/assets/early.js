// Runs before the first paint: it sets the theme, and takes the token out of the address bar.
{
  const address = new URL(location);
  if (address.searchParams.has("token")) {
    localStorage.setItem("token", address.searchParams.get("token"));
    address.searchParams.delete("token");
    history.replaceState(null, "", address);
  }
  document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
}

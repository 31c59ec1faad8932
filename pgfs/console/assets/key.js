// Reloads this address with the key that the browser stored from the console's latest URL. False if it has no newer key.
export function renewKey() {
  const address = new URL(location);
  const key = localStorage.getItem("key");
  if (!key || (key === address.searchParams.get("key") && !address.searchParams.has("token"))) return false;
  address.searchParams.delete("token");
  address.searchParams.set("key", key);
  location.replace(address);
  return true;
}

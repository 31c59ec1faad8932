// An element with data-key is clicked, or selected for typing, by that key. j and k walk through those with data-item.
let prefix = "";

function walk(step) {
  const items = [...document.querySelectorAll("[data-item]")].filter((item) => item.checkVisibility());
  const here = items.findLastIndex((item) => (item.closest(".event, tr") ?? item).contains(document.activeElement));
  const next = here < 0 ? items.find((item) => item.getBoundingClientRect().top >= 0) : items[here + step];
  next?.focus();
}

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !event.repeat) {
    const button = document.querySelector("#confirm button");
    if (button) event.preventDefault();
    button?.click();
    return;
  }
  const isTyping = event.target.matches("input:not([type=range]), textarea, dialog *");
  if (isTyping || event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"))) return;
  const keys = prefix + event.key;
  prefix = keys === "g" ? "g " : "";
  if (keys === "j" || keys === "k") walk(keys === "j" ? 1 : -1);
  const target = [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === keys);
  if (!target?.matches("input")) return target?.click();
  event.preventDefault();
  target.select();
});

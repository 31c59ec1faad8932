// Replaces a part of the page with the same part of a fresh one, and keeps the reader's place in it.
const SETTLING_MILLISECONDS = 700;

export async function load(address, signal) {
  const response = await fetch(address, { signal });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

export function swap(old, fresh) {
  for (const details of old.querySelectorAll("details[id]")) {
    const same = fresh.querySelector(`#${CSS.escape(details.id)}`);
    if (same) same.open = details.open;
  }
  const focused = old.contains(document.activeElement) && signature(document.activeElement);
  const anchor = [...old.querySelectorAll(".event")].find((row) => row.getBoundingClientRect().top >= 0);
  const offset = scrollY > 0 && anchor?.getBoundingClientRect().top;
  const treeScroll = old.querySelector(".tree")?.scrollTop;
  old.replaceWith(fresh);
  fresh.querySelector(".tree")?.scrollTo(0, treeScroll);
  const moved = offset && document.getElementById(anchor.id);
  if (moved) scrollBy(0, moved.getBoundingClientRect().top - offset);
  if (focused) {
    const candidates = [...fresh.querySelectorAll("a, button, input, summary, [tabindex]")];
    candidates.find((element) => signature(element) === focused)?.focus({ preventScroll: true });
  }
  // Another approval may now lie under the pointer.
  for (const button of fresh.querySelectorAll(".approval button")) {
    button.disabled = true;
    setTimeout(() => (button.disabled = false), SETTLING_MILLISECONDS);
  }
}

function signature(element) {
  return [element.closest("[id]")?.id, element.tagName, element.getAttribute("href") ?? element.textContent].join();
}

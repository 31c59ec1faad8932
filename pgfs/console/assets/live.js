// Polls for changes. After one, a <main> with data-updates="live" is updated in place, and one with data-current asks
// that URL whether the page is out of date.
import { renewKey } from "./key.js";
import { load, swap } from "./swap.js";

const PAUSE_MILLISECONDS = 700;
const PATIENCE_MILLISECONDS = 10000;
const SETTLING_MILLISECONDS = 700;
const moved = document.getElementById("moved");
const connection = document.getElementById("connection");
const title = document.title;
let isPressed = false;

function say(state, text) {
  connection.className = state;
  if (connection.textContent !== text) connection.textContent = text;
}

function isBusy(main) {
  return isPressed || main.querySelector("[aria-busy], [data-sent]");
}

// A click that was aimed at one approval must not answer another that has just taken its place.
function refresh(main, fresh) {
  const answers = () => [...main.querySelectorAll(".approval button")];
  const places = answers().map((button) => [button, button.getBoundingClientRect()]);
  swap(main, fresh);
  for (const button of answers()) {
    const { top, bottom } = button.getBoundingClientRect();
    const card = button.closest(".approval");
    if (places.some(([other, was]) => !card.contains(other) && was.top < bottom && top < was.bottom)) {
      button.disabled = true;
      setTimeout(() => (button.disabled = false), SETTLING_MILLISECONDS);
    }
  }
}

async function checkCurrent(main, stamp) {
  const asked = main.dataset.current;
  const response = await fetch(asked);
  if (!response.ok || asked !== main.dataset.current) return;
  moved.hidden = await response.json();
  main.dataset.stamp = stamp;
}

async function look() {
  const main = document.getElementById("main");
  const response = await fetch(main.dataset.pulse, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  if (response.status === 401) return renewKey() || say("lost", "Open the new URL of the console");
  if (!response.ok) return say("lost", response.status === 503 ? "The database is away" : "No news");
  const pulse = await response.json();
  say("live", "Live");
  Object.assign(document.getElementById("waiting"), { textContent: pulse.approvals, hidden: !pulse.approvals });
  document.title = pulse.approvals ? `(${pulse.approvals}) ${title}` : title;
  if (pulse.stamp === main.dataset.stamp || document.hidden || isBusy(main)) return;
  if (main.dataset.current && moved.hidden) return checkCurrent(main, pulse.stamp);
  if (main.dataset.updates !== "live") return;
  const address = location.href;
  const fresh = (await load(address)).getElementById("main");
  if (fresh && address === location.href && !isBusy(main)) refresh(main, fresh);
}

async function keepLooking() {
  const began = performance.now();
  await look().catch(() => say("lost", "The console does not answer"));
  // A page that is slow to make is asked for less often.
  setTimeout(keepLooking, Math.min(Math.max(PAUSE_MILLISECONDS, 3 * (performance.now() - began)), PATIENCE_MILLISECONDS));
}

// In place, so that what has been typed stays.
moved.querySelector("a").addEventListener("click", async (event) => {
  event.preventDefault();
  const { href } = event.target;
  const fresh = (await load(href).catch(() => null))?.getElementById("main");
  if (!fresh) return location.assign(href);
  swap(document.getElementById("main"), fresh);
  moved.hidden = true;
});

addEventListener("pointerdown", (event) => (isPressed = event.button === 0)); // a context menu keeps its pointerup
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (isPressed = false));
keepLooking();

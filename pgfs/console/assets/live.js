// Asks for news. A page whose main has data-updates="live" is shown anew, and one with "notice" says that it is old.
import { load, swap } from "./swap.js";

const PAUSE_MILLISECONDS = 700;
const PATIENCE_MILLISECONDS = 10000;
const connection = document.getElementById("connection");
const title = document.title;
let isPressed = false;

function say(state, text) {
  connection.className = state;
  if (connection.textContent !== text) connection.textContent = text;
}

function isBusy(main) {
  const isTyping = document.activeElement.matches("input:not([type=range])");
  return isPressed || isTyping || !getSelection().isCollapsed || main.querySelector("[aria-busy], [data-sent]");
}

async function look() {
  const main = document.getElementById("main");
  const response = await fetch(main.dataset.pulse, { signal: AbortSignal.timeout(PATIENCE_MILLISECONDS) });
  if (response.status === 401) return say("lost", "Open the new URL of the console");
  if (!response.ok) return say("lost", response.status === 503 ? "The database is away" : "No news");
  const pulse = await response.json();
  say("live", "Live");
  Object.assign(document.getElementById("waiting"), { textContent: pulse.approvals, hidden: !pulse.approvals });
  document.title = pulse.approvals ? `(${pulse.approvals}) ${title}` : title;
  if (main.dataset.updates === "notice") document.getElementById("moved").hidden = pulse.head === main.dataset.head;
  if (main.dataset.updates !== "live" || pulse.stamp === main.dataset.stamp || document.hidden || isBusy(main)) return;
  const address = location.href;
  const fresh = (await load(address)).getElementById("main");
  if (fresh && address === location.href && !isBusy(main)) swap(main, fresh);
}

async function keepLooking() {
  const began = performance.now();
  await look().catch(() => say("lost", "The console does not answer"));
  // A page that is slow to make is asked for less often.
  setTimeout(keepLooking, Math.min(Math.max(PAUSE_MILLISECONDS, 3 * (performance.now() - began)), PATIENCE_MILLISECONDS));
}

addEventListener("pointerdown", () => (isPressed = true));
for (const type of ["pointerup", "pointercancel", "blur"]) addEventListener(type, () => (isPressed = false));
keepLooking();

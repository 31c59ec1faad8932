// Shows the tree at the slider's moment, and keeps that moment in the URL.
import { load, swap } from "./swap.js";

let isLoading = false;

function at(ref) {
  const address = new URL(location);
  address.searchParams.set("at", ref);
  address.searchParams.delete("done");
  return address;
}

// While one moment loads, only the last that the slider reached is kept.
async function follow() {
  const slider = document.getElementById("slider");
  const { ref, text } = slider.list.options[slider.value].dataset;
  slider.ariaValueText = document.querySelector(".slider output").value = text;
  document.querySelector("#moment input").value = ref;
  history.replaceState(null, "", at(ref));
  document.getElementById("main").dataset.updates = ref === "now" ? "live" : "";
  if (isLoading) return;
  isLoading = true;
  const browser = document.getElementById("browser");
  browser.ariaBusy = "true";
  const page = await load(at(ref)).catch(() => null);
  const fresh = page?.getElementById("browser") ?? failure(page);
  swap(browser, fresh);
  isLoading = false;
  if (slider.list.options[slider.value].dataset.ref !== ref) follow();
}

function failure(page) {
  const box = Object.assign(document.createElement("div"), { id: "browser" });
  box.append(page?.querySelector("section[role=alert]") ?? "The console does not answer.");
  return box;
}

document.addEventListener("input", (event) => event.target.id === "slider" && follow());

document.addEventListener("click", (event) => {
  const step = { earlier: -1, later: 1 }[event.target.id];
  if (!step) return;
  document.getElementById("slider").valueAsNumber += step;
  follow();
});

document.addEventListener("submit", (event) => {
  if (event.target.id !== "moment") return;
  event.preventDefault();
  location.assign(at(event.target.elements.at.value || "now"));
});

// Pages come from the server. This adds keys, the slider, live updates, and the token that a change needs.
import "./keys.js";
import "./live.js";
import "./slider.js";

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  const token = localStorage.getItem("token");
  if (!token || form.dataset.sent) {
    event.preventDefault();
    document.getElementById("no-token").hidden = Boolean(token);
    return;
  }
  form.dataset.sent = "yes";
  form.append(Object.assign(document.createElement("input"), { type: "hidden", name: "token", value: token }));
});

// Going back may show a page as it was left.
addEventListener("pageshow", () => {
  for (const form of document.forms) delete form.dataset.sent;
});

// An error returns to the page that was left, which then opens where it was scrolled to.
addEventListener("pagehide", () => sessionStorage.setItem("scrolled", scrollY));
if (document.getElementById("failure")) scrollTo(0, sessionStorage.getItem("scrolled"));

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
});

document.getElementById("help").addEventListener("click", () => document.getElementById("keys").showModal());

document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("theme", (dataset.theme = isDark ? "light" : "dark"));
});

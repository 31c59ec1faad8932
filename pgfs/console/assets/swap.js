// Brings a part of the page up to date with the same part of a fresh one. It edits the nodes that are there, since
// the browser keeps focus, typed text, selections and scroll positions only for as long as their nodes last.

export async function load(address, signal) {
  const response = await fetch(address, { signal });
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

export function swap(old, fresh) {
  const focused = document.activeElement;
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  const anchor = [...old.querySelectorAll(".event")].find((row) => row.getBoundingClientRect().top >= 0);
  const offset = scrollY > 0 && anchor?.getBoundingClientRect().top;
  update(old, fresh);
  if (offset && anchor.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - offset);
  // A node that has changed its place has lost these two.
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (!isCollapsed && anchorNode.isConnected && focusNode.isConnected && !focused.matches("input")) {
    selection.setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
  }
}

function within(node, offset) {
  return Math.min(offset, node.length ?? node.childNodes.length);
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // the reader opens and closes
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (old.type === "range") old.value = fresh.value;
  const pairs = paired([...old.childNodes], [...fresh.childNodes]);
  const kept = new Set(pairs.values());
  for (const child of [...old.childNodes]) if (!kept.has(child) && !isBlank(child)) child.remove();
  let next = old.firstChild;
  function pass() {
    const passed = next;
    next = passed.nextSibling;
    return passed;
  }
  for (const [wanted, match] of pairs) {
    while (match && isBlank(next)) pass().remove();
    const same = match ?? (isBlank(wanted) && isBlank(next) ? next : null);
    if (same) update(same, wanted);
    if (same && same === next) pass();
    else old.insertBefore(same ?? wanted, next);
  }
  while (next) pass().remove();
}

// Maps each fresh node to the old one that shows the same thing, if any does. The most reliable matches go first.
function paired(olds, freshes) {
  const pairs = new Map(freshes.map((node) => [node, null]));
  const free = new Set(olds);
  for (const sign of [identity, (node) => node.outerHTML, kind]) {
    const candidates = Map.groupBy(free, sign);
    for (const [node, same] of pairs) {
      const key = !same && sign(node);
      const found = key && candidates.get(key)?.shift();
      if (!found) continue;
      pairs.set(node, found);
      free.delete(found);
    }
  }
  return pairs;
}

// A row of a table is known by where its link leads.
function identity(node) {
  const name = node.id || (node.nodeName === "TR" && node.querySelector("a[data-item]")?.getAttribute("href"));
  return name && `${node.nodeName} ${name}`;
}

function kind(node) {
  return !identity(node) && !isBlank(node) && `${node.nodeName} ${node.classList?.[0]}`;
}

// Such text is taken as it comes. If it were paired, the elements between it would have to move.
function isBlank(node) {
  return node?.data?.trim() === "";
}

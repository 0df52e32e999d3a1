// Puts values on the page, always as text.

export const find = (selector, root = document) => root.querySelector(selector);

export const copy = (template) => find(template).content.firstElementChild.cloneNode(true);

/** Takes a text for each selector. One that is unchanged is left alone, so it stays selected and is not read out again. */
export function fill(root, texts) {
  for (const [selector, text] of Object.entries(texts)) {
    const element = find(selector, root);
    if (element.textContent !== text) element.textContent = text;
  }
}

/** Divides a bar among its parts, in proportion to their sizes. */
export function divide(bar, sizes) {
  const total = Object.values(sizes).reduce((sum, size) => sum + size, 0);
  for (const part of bar.children) {
    part.hidden = !sizes[part.className];
    part.style.flexGrow = (100 * (sizes[part.className] ?? 0)) / total;
  }
}

export const count = (value) => Math.round(value).toLocaleString("en");
export const rounded = (value) => (value < 10 ? String(+value.toFixed(1)) : count(value));
export const percent = (share) => `${rounded(100 * share)}%`;
export const duration = (seconds) => (seconds < 1 ? `${rounded(1000 * seconds)} ms` : `${seconds.toFixed(2)} s`);

export function bytes(size) {
  const power = Math.floor(Math.log2(Math.max(size, 1)) / 10);
  return `${rounded(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

// Elements, number formats and axes. Strings only ever become text nodes, so no name from a model is read as markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS(document.querySelector("svg").namespaceURI, tag), attributes, children);
const byId = (id) => document.getElementById(id);

const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);
const largest = (items, measure) => items.reduce((most, item) => Math.max(most, measure(item)), 0);
const digits = (number) => String(Number(number.toPrecision(3)));
const percent = (share) => `${Math.round(100 * share)}%`;

function withPrefix(number, unit) {
  const power = number ? Math.min(Math.max(Math.floor(Math.log10(digits(number)) / 3), -3), 4) : 0;
  return `${digits(number / 1000 ** power)} ${["n", "µ", "m", "", "k", "M", "G", "T"][power + 3]}${unit}`;
}
const duration = (seconds) => withPrefix(seconds, "s");
const size = (bytes) => withPrefix(bytes, "B");

// A scale has ticks, and tells how far along its axis a value lies, from 0 to 1.

function linearScale(high) {
  high ||= 1;
  const decade = 10 ** Math.floor(Math.log10(high / 6));
  const step = decade * [1, 2, 5, 10].find((factor) => high / (factor * decade) <= 6);
  const ticks = Array.from({ length: Math.floor(high / step) + 1 }, (_, i) => i * step);
  return { ticks, share: (value) => value / high };
}

function logScale(low, high) {
  const first = Math.floor(Math.log10(low)), last = Math.log10(high);
  const ticks = Array.from({ length: Math.floor(last) - first + 1 }, (_, i) => 10 ** (first + i));
  return { ticks, low: ticks[0], high, share: (value) => (Math.log10(value) - first) / (last - first) };
}

// Draws the grid and the labels of two scales, and returns functions from values to coordinates.
function drawAxes(chart, across, up) {
  const { width, height } = chart.viewBox.baseVal;
  const left = 62, right = width - 18, top = 8, bottom = height - (across.title ? 38 : 22);
  const x = (value) => left + (right - left) * across.share(value);
  const y = (value) => bottom - (bottom - top) * up.share(value);
  for (const tick of across.ticks) {
    chart.append(
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      svg("text", { x: x(tick), y: bottom + 15, "text-anchor": "middle" }, across.format(tick)),
    );
  }
  for (const tick of up.ticks) {
    chart.append(
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }, up.format(tick)),
    );
  }
  const title = (text, transform) => svg("text", { transform, "text-anchor": "middle" }, text ?? "");
  chart.append(
    title(across.title, `translate(${(left + right) / 2} ${height - 5})`),
    title(up.title, `translate(12 ${(top + bottom) / 2}) rotate(-90)`),
  );
  return { x, y };
}

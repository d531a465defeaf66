// What all parts of the page use. report.py joins the report*.js files into one script, with this one first.
// Text from a run only ever becomes a text node or an attribute's value, never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const severalRuns = data.runs.length > 1;

const SVG_TAGS = ["svg", "line", "polyline", "circle", "text"];
const PALETTE = ["#2f6fde", "#e07b00", "#1f9254", "#d0342c", "#8d5bd4", "#0e9aa7", "#c2489a", "#8a7a1e"];

const $ = (selector) => document.querySelector(selector);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const colour = (index) => PALETTE[index] ?? `hsl(${index * 137.5} 55% 50%)`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Children may be nested in arrays, and those that are empty or false are left out.
function make(tag, attributes, ...children) {
  const node = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

function written(value) {
  const extreme = value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6);
  return extreme ? value.toExponential() : String(value);
}

function rounded(value) {
  if (value === null) return "none";
  return written(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 4)));
}

// The number of characters that all the texts begin with, or end with.
function sharedStart(texts) {
  let length = 0;
  while (length < texts[0].length && texts.every((text) => text[length] === texts[0][length])) length += 1;
  return length;
}

function sharedEnd(texts) {
  return sharedStart(texts.map((text) => text.split("").reverse().join("")));
}

// Where a key moves to among `count` items, or undefined for a key that does not move.
function placeAfterKey(event, place, count) {
  if (event.altKey || event.ctrlKey || event.metaKey) return undefined; // the browser's own shortcuts
  const places = {
    ArrowLeft: place - 1,
    ArrowRight: place + 1,
    PageUp: place - 10,
    PageDown: place + 10,
    Home: 0,
    End: count - 1,
  };
  if (!Object.hasOwn(places, event.key)) return undefined;
  event.preventDefault();
  return clamp(places[event.key], 0, count - 1);
}

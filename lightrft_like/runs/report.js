"use strict";
// Text from a run only ever becomes a text node or an attribute's value, never markup.
const data = JSON.parse(document.getElementById("data").textContent);
const several = data.runs.length > 1;
const $ = (selector) => document.querySelector(selector);
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const written = (value) => (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e6) ? value.toExponential() : String(value));
const short = (value) => (value === null ? "none" : written(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 4))));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const PALETTE = ["#2f6fde", "#e07b00", "#1f9254", "#d0342c", "#8d5bd4", "#0e9aa7", "#c2489a", "#8a7a1e"];
const colour = (index) => PALETTE[index] ?? `hsl(${index * 137.5} 55% 50%)`;

function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "polyline", "circle", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(2).filter(Boolean));
  return node;
}

// Curves

const CHARTS = [
  ["Reward", /^(eval\/)?reward$/],
  ["Reward by part", /^reward\//],
  ["Loss", /^(eval\/)?loss$/],
  ["Accuracy", /^(eval\/)?accuracy/],
  ["KL from the reference", /^kl$/],
  ["Entropy", /^entropy$/],
  ["Answer length in tokens", /^completion_length$/],
  ["Truncated answers", /^truncated$/],
  ["Repetition and reflection", /^(repetition|reflection)$/],
  ["Log-prob gap", /^logprob_gap$/],
  ["Gradient norm", /^grad_norm$/],
  ["Seconds by phase", /^\w+_seconds$/],
];

function ticks(low, high, least) {
  const rough = Math.max(least, (high - low) / 4), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step - 1e-9), count = Math.floor(high / step + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, index) => Number(((first + index) * step).toPrecision(8)));
}

function chart(title, lines) {
  const steps = lines.flatMap((line) => line.steps), values = lines.flatMap((line) => line.values);
  const last = Math.max(1, ...steps);
  let low = Math.min(...values), high = Math.max(...values);
  if (low > 0 && low < high / 4) low = 0;
  if (low === high) [low, high] = [Math.min(0, low), low ? Math.max(0, low) : 1];
  const x = (step) => 42 + (246 * step) / last, y = (value) => 106 - (98 * (value - low)) / (high - low);
  const cursor = make("line", { class: "cursor", y1: 4, y2: 108, visibility: "hidden" });
  const svg = make("svg", { viewBox: "0 0 300 124", role: "img", "aria-label": `${title} by step` },
    ticks(low, high, 0).map((value) => [
      make("line", { x1: 42, x2: 288, y1: y(value), y2: y(value) }),
      make("text", { x: 37, y: y(value) + 3, "text-anchor": "end" }, written(value)),
    ]),
    ticks(0, last, 1).map((step) => make("text", { x: x(step), y: 121, "text-anchor": "middle" }, String(step))),
    cursor);
  for (const line of lines) {
    const draw = (own, style) => make("polyline", { points: own.map((v, i) => `${x(line.steps[i])},${y(v)}`).join(" "), stroke: line.colour, ...style });
    // A long curve is drawn faintly, under its moving average. The window narrows at the ends, which stay where they are.
    const reach = line.heldOut ? 0 : Math.floor(line.values.length / 50);
    const smooth = line.values.map((_, index) => {
      const own = Math.min(reach, index, line.values.length - 1 - index);
      return mean(line.values.slice(index - own, index + own + 1));
    });
    if (reach) svg.append(draw(line.values, { opacity: 0.22 }));
    svg.append(draw(smooth, line.heldOut ? { "stroke-dasharray": "4 3" } : {}));
    if (line.steps.length <= (line.heldOut ? 25 : 1))
      svg.append(...line.steps.map((step, i) => make("circle", { cx: x(step), cy: y(line.values[i]), r: 2.5, fill: line.colour })));
  }
  const legend = make("div", { class: "legend" }), where = make("small", {});
  function read(step) {
    where.textContent = step === undefined ? "" : ` near step ${step}`;
    cursor.setAttribute("visibility", step === undefined ? "hidden" : "visible");
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, x(step ?? last));
    legend.replaceChildren(...lines.map((line) => {
      const distances = line.steps.map((own) => Math.abs(own - (step ?? last)));
      const value = line.values[distances.indexOf(Math.min(...distances))];
      return make("span", { style: `--colour: ${line.colour}`, class: line.heldOut ? "dashed" : "" }, `${line.label} `, make("b", {}, short(value)));
    }));
  }
  svg.onpointermove = (event) => {
    const place = (300 * (event.clientX - svg.getBoundingClientRect().left)) / svg.getBoundingClientRect().width;
    read(Math.max(0, Math.min(last, Math.round(((place - 42) / 246) * last))));
  };
  svg.onpointerleave = () => read();
  read();
  return make("figure", {}, make("figcaption", {}, title, where), svg, legend);
}

const trainingName = (name) => name.replace(/^eval\//, "");

// With one run, colours tell metrics apart. With several they tell runs apart, and each metric has a chart of its own.
function charts(title, names) {
  const kinds = [...new Set(names.map(trainingName))];
  if (several && kinds.length > 1) return kinds.flatMap((kind) => charts(kind, names.filter((name) => trainingName(name) === kind)));
  const lines = data.runs.flatMap((run, index) =>
    names.filter((name) => Object.hasOwn(run.curves, name)).map((name, place) => {
      const heldOut = name.startsWith("eval/"), [steps, values] = run.curves[name];
      const label = several ? run.name + (heldOut ? " held-out" : "") : name.replace(/^reward\/|_seconds$/, "");
      return { label, steps, values, heldOut, colour: colour(several ? index : place) };
    }));
  return lines.length ? [chart(title, lines)] : [];
}

function showCurves() {
  const left = new Set(data.runs.flatMap((run) => Object.keys(run.curves)));
  const offline = data.runs.some((run) => !run.curves.reward);
  for (const [title, pattern] of CHARTS) {
    const names = [...left].filter((name) => pattern.test(name)).sort((a, b) => a.startsWith("eval/") - b.startsWith("eval/"));
    // A single part is the reward again, and a policy gradient's loss says little.
    if ((title === "Reward by part" && names.length < 2) || (title === "Loss" && !offline)) continue;
    $("#curves").append(...charts(title, names));
    for (const name of names) left.delete(name);
  }
  $("#others").addEventListener("toggle", () => {
    const kinds = [...new Set([...left].map(trainingName))].sort();
    $("#others section").append(...kinds.flatMap((kind) => charts(kind, [kind, `eval/${kind}`].filter((name) => left.has(name)))));
  }, { once: true });
  document.querySelectorAll(".verdict .run").forEach((node, index) => node.style.setProperty("--colour", colour(index)));
}

// Samples

const PAGE = 40;
const groups = data.groups.map(([run, group]) => ({ ...group, run })).sort((a, b) => b.step - a.step || a.run - b.run);
const filters = $("#filters")?.elements;
const textOf = (sample) => sample.turns.map((turn) => turn.text ?? turn.tokens.join("")).join("\n");
const scored = (group) => group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
const missing = (text) => make("div", { class: "missing" }, text);
const ABSENT = { entropy: "No entropy: its step did not pass it through the model.", advantages: "No advantage: it was not trained on in this step." };
const scales = {};

// The size at which a shade is full: all but a twentieth of the page's values lie below it.
function scaleOf(shade) {
  const sizes = () => groups.flatMap((group) => group.samples.flatMap((sample) => sample.turns.flatMap((turn) => turn[shade] ?? [])));
  if (!(shade in scales)) {
    const sorted = Float32Array.from(sizes().filter(Boolean), Math.abs).sort();
    scales[shade] = sorted[Math.floor(0.95 * sorted.length)] ?? 1;
  }
  return scales[shade];
}

function tint(shade, value) {
  const hue = shade === "entropy" ? "240 140 0" : value > 0 ? "31 160 84" : "220 52 44";
  return `background: rgb(${hue} / ${(0.55 * Math.min(1, Math.abs(value) / scaleOf(shade))).toFixed(2)})`;
}

function medium(name, source) {
  if (!Object.hasOwn(data.media, name)) return missing(`[${source} is left out of this page]`);
  const url = data.media[name], kind = url.slice("data:".length, url.indexOf("/"));
  return make(kind === "image" ? "img" : kind, { src: url, title: source, ...(kind === "image" ? { alt: source } : { controls: "" }) });
}

function tokens(turn, shade) {
  const at = (name, index) => turn[name]?.[turn[name].length > 1 ? index : 0] ?? null;
  return turn.tokens.map((token, index) => {
    const title = `entropy ${short(at("entropy", index))}, advantage ${short(at("advantages", index))}`;
    const node = make("span", { title, style: at(shade, index) === null ? "" : tint(shade, at(shade, index)) }, token);
    return index === turn.gap[0] && turn.gap[1] ? [missing(`[${counted(turn.gap[1], "token")} left out]`), node] : node;
  });
}

function card(sample, average, shade) {
  const pictures = [...sample.previews], parts = Object.entries(sample.rewards);
  const side = sample.reward === null || Math.abs(sample.reward - average) < 1e-9 ? "" : sample.reward > average ? "above" : "below";
  const facts = [
    counted(sample.length, "token"),
    { stop: "", length: "cut off", turns: "out of turns" }[sample.finish_reason] ?? sample.finish_reason,
    sample.repetition && `${Math.round(100 * sample.repetition)}% repeated`,
    sample.reflections && counted(sample.reflections, "reflection"),
    ...(parts.length > 1 ? parts.map(([name, value]) => `${name} ${short(value)}`) : []),
  ];
  const turns = sample.turns.map((turn) =>
    turn.role === "assistant"
      ? make("div", { class: "text answer" }, turn.tokens ? tokens(turn, shade) : turn.text)
      : make("div", { class: "text observation" }, `${turn.role}: ${turn.text}`, pictures.splice(0, turn.pictures).map((name) => medium(name, "a picture"))));
  const spoken = sample.turns.find((turn) => turn.tokens);
  return make("div", { class: `sample ${side}` },
    make("b", {}, sample.reward === null ? "Unscored" : `Reward ${short(sample.reward)}`),
    make("small", {}, facts.filter(Boolean).join(" · ")),
    turns,
    Object.entries(sample.extras).map(([name, value]) => make("small", {}, `${name}: ${value}`)),
    shade && !spoken?.[shade] && missing(spoken ? ABSENT[shade] : "Its tokens were not recorded, so it is not shaded."));
}

function contents(group, samples) {
  const average = mean(scored(group)), best = samples.toSorted((a, b) => (b.reward ?? -1e308) - (a.reward ?? -1e308));
  const width = samples.every((sample) => sample.turns.length === 1 && textOf(sample).length < 40) ? 9 : 18;
  return [
    make("div", { class: "question" },
      group.sources.map((source, index) => medium(group.previews[index], source)),
      make("div", {}, make("div", { class: "text" }, group.prompt), group.reference && make("p", {}, make("small", {}, "Reference: "), group.reference))),
    make("div", { class: "samples", style: `--width: ${width}rem` }, best.map((sample) => card(sample, average, filters.shade.value))),
    samples.length < group.size ? missing(`${samples.length} of the group's ${group.size} samples are shown.`) : "",
  ];
}

function entry([group, samples]) {
  const rewards = scored(group), [low, high] = [Math.min(...rewards), Math.max(...rewards)];
  // Roughly the last question, without the chat template around it.
  const bare = group.prompt.split(/>user[:\n]/i).at(-1).replace(/<[^<>\s]*>/g, " ");
  const words = bare.replace(/\s+/g, " ").replace(/ (assistant|model):? ?$/i, "").trim();
  const summary = make("summary", {},
    several && make("b", { class: "run", style: `--colour: ${colour(group.run)}` }, data.runs[group.run].name),
    make("b", {}, `Step ${group.step}`),
    make("span", {}, rewards.length ? `reward ${short(mean(rewards))} (${low === high ? "all equal" : `${short(low)} to ${short(high)}`})` : "unscored"),
    make("small", {}, `row ${group.row} · ${words.length > 130 ? "…" : ""}${words.slice(-130)}`));
  const node = make("details", { class: "group" }, summary);
  // Tokens and media are built only while their group is open.
  node.ontoggle = () => {
    group.open = node.open;
    while (summary.nextSibling) summary.nextSibling.remove();
    if (node.open) node.append(...contents(group, samples));
  };
  node.open = Boolean(group.open);
  return node;
}

function showGroups() {
  const { run, step, least, most, shade } = Object.fromEntries(new FormData($("#filters")));
  const text = filters.text.value.toLowerCase(), has = (own) => own.toLowerCase().includes(text);
  const paid = ({ reward }) => (!least && !most) || (reward !== null && (!least || reward >= +least) && (!most || reward <= +most));
  const found = groups
    .filter((group) => (!run || group.run === +run) && (!step || group.step === +step))
    .map((group) => {
      const asked = has(group.prompt);
      return [group, group.samples.filter((sample) => paid(sample) && (asked || has(textOf(sample))))];
    })
    .filter(([, samples]) => samples.length);
  const total = found.reduce((sum, [, samples]) => sum + samples.length, 0);
  $("#count").textContent = `Found ${counted(total, "sample")} in ${counted(found.length, "group")}.`;
  const marks = shade ? (shade === "entropy" ? [0, 0.5, 1] : [-1, 0, 1]).map((share) => share * scaleOf(shade)) : [];
  $("#scale").replaceChildren(...marks.map((value) => make("span", { style: tint(shade, value) }, short(value))));
  $("#groups").replaceChildren();
  $("#more").onclick = () => {
    $("#groups").append(...found.splice(0, PAGE).map(entry));
    $("#more").hidden = !found.length;
  };
  $("#more").onclick();
}

showCurves();
if (filters) {
  filters.run.append(...data.runs.map((run, index) => make("option", { value: index }, run.name)));
  filters.step.append(...[...new Set(groups.map((group) => String(group.step)))].map((step) => make("option", {}, step)));
  $("#filters").oninput = showGroups;
  $("#filters").onsubmit = (event) => event.preventDefault();
  const telling = groups.slice(0, 8).find((group) => new Set(scored(group)).size > 1) ?? groups[0];
  if (telling) telling.open = true;
  showGroups();
}

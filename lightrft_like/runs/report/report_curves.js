// The charts of the metrics. A line is {label, steps, firstSteps, values, heldOut, colour, run}, and its value at a
// place is the mean over the steps from `firstSteps` to `steps` there.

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
const FRAME = { width: 300, height: 124, left: 42, right: 288, top: 8, bottom: 106 };
const MOST_DOTS = 25; // on a held-out line

const isHeldOut = (name) => name.startsWith("eval/");
const trainingName = (name) => name.replace(/^eval\//, "");

// Round numbers between the ends, at least `leastGap` apart.
function ticks(low, high, leastGap) {
  const roughGap = Math.max(leastGap, (high - low) / 4);
  const power = 10 ** Math.floor(Math.log10(roughGap));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= roughGap);
  const first = Math.ceil(low / gap - 1e-9);
  const count = Math.floor(high / gap + 1e-9) - first + 1;
  return Array.from({ length: count }, (_, index) => Number(((first + index) * gap).toPrecision(8)));
}

function scaleFor(lines) {
  const values = lines.flatMap((line) => line.values);
  const lastStep = Math.max(1, ...lines.map((line) => line.steps.at(-1)));
  let low = Math.min(...values);
  let high = Math.max(...values);
  if (low > 0 && low < high / 4) low = 0;
  if (low === high) [low, high] = low === 0 ? [0, 1] : [Math.min(0, low), Math.max(0, low)];
  const width = FRAME.right - FRAME.left;
  return {
    low,
    high,
    lastStep,
    x: (step) => FRAME.left + (width * step) / lastStep,
    y: (value) => FRAME.bottom - ((FRAME.bottom - FRAME.top) * (value - low)) / (high - low),
    stepAt: (x) => ((x - FRAME.left) / width) * lastStep,
  };
}

function drawAxes({ low, high, lastStep, x, y }) {
  const values = ticks(low, high, 0).map((value) => [
    make("line", { x1: FRAME.left, x2: FRAME.right, y1: y(value), y2: y(value) }),
    make("text", { x: FRAME.left - 5, y: y(value) + 3, "text-anchor": "end" }, written(value)),
  ]);
  const steps = ticks(0, lastStep, 1).map((step) =>
    make("text", { x: x(step), y: FRAME.height - 3, "text-anchor": "middle" }, String(step)),
  );
  return [values, steps];
}

// The window narrows at the ends, which stay where they are.
function movingAverage(values, reach) {
  return values.map((_, index) => {
    const own = Math.min(reach, index, values.length - 1 - index);
    return mean(values.slice(index - own, index + own + 1));
  });
}

// A long line is drawn faintly, under its moving average.
function drawLine(line, { x, y }) {
  function polyline(values, style) {
    const points = values.map((value, index) => `${x(line.steps[index])},${y(value)}`);
    return make("polyline", { points: points.join(" "), stroke: line.colour, ...style });
  }
  const dot = (step, index) => make("circle", { cx: x(step), cy: y(line.values[index]), r: 2.5, fill: line.colour });
  const reach = line.heldOut ? 0 : Math.floor(line.values.length / 50);
  const hasDots = line.steps.length <= (line.heldOut ? MOST_DOTS : 1);
  return [
    reach > 0 && polyline(line.values, { opacity: 0.22 }),
    polyline(movingAverage(line.values, reach), line.heldOut ? { "stroke-dasharray": "4 3" } : {}),
    hasDots && line.steps.map(dot),
  ];
}

// The steps at which a run went on with changed code.
function drawChanges(lines, { x, lastStep }) {
  const runs = [...new Set(lines.map((line) => line.run))];
  return runs.map((run) =>
    data.runs[run].changes.filter((step) => step <= lastStep).map((step) => {
      const style = severalRuns ? `--colour: ${colour(run)}` : "";
      const label = step > lastStep / 2 ? { x: x(step) - 3, "text-anchor": "end" } : { x: x(step) + 3 };
      return [
        make("line", { class: "change", style, x1: x(step), x2: x(step), y1: 0, y2: FRAME.bottom }),
        make("text", { class: "change", y: FRAME.bottom - 4, ...label }, "changed"),
      ];
    }),
  );
}

// What a line says at a step. A value that is not of just that step names its own.
function legendEntry(line, step, atRest) {
  const covers = (last, index) => line.firstSteps[index] <= step && step <= last;
  const index = atRest ? line.steps.length - 1 : line.steps.findIndex(covers);
  const first = line.firstSteps[index];
  const last = line.steps[index];
  let origin = "";
  if (first !== last) origin = ` (steps ${first} to ${last})`;
  else if (index >= 0 && last !== step) origin = ` (step ${last})`;
  const value = make("b", {}, index < 0 ? "no value" : rounded(line.values[index]));
  const attributes = { style: `--colour: ${line.colour}`, class: line.heldOut ? "dashed" : "" };
  return make("span", attributes, `${line.label} `, value, origin);
}

// Lets a mouse, a finger or the keyboard pick one of the steps that have a value.
function makeReadable(figure, lines, scale) {
  const svg = figure.querySelector("svg");
  const cursor = svg.appendChild(make("line", { class: "cursor", y1: FRAME.top - 4, y2: FRAME.bottom + 2 }));
  const steps = [...new Set(lines.flatMap((line) => line.steps))].sort((a, b) => a - b);
  let place;

  // With no place, the legend has each line's latest value.
  function read(picked) {
    const atRest = picked === undefined;
    place = picked ?? steps.length - 1;
    const step = steps[place];
    const entries = lines.map((line) => legendEntry(line, step, atRest));
    figure.querySelector("figcaption small").textContent = atRest ? "" : ` at step ${step}`;
    figure.querySelector(".legend").replaceChildren(...entries);
    cursor.setAttribute("visibility", atRest ? "hidden" : "visible");
    cursor.setAttribute("x1", scale.x(step));
    cursor.setAttribute("x2", scale.x(step));
    svg.setAttribute("aria-valuenow", step);
    svg.setAttribute("aria-valuetext", `step ${step}: ${entries.map((entry) => entry.textContent).join(", ")}`);
  }

  function readAtPointer(event) {
    const box = svg.getBoundingClientRect();
    const pointed = scale.stepAt((FRAME.width * (event.clientX - box.left)) / box.width);
    const distances = steps.map((step) => Math.abs(step - pointed));
    read(distances.indexOf(Math.min(...distances)));
  }

  svg.addEventListener("pointerdown", readAtPointer);
  svg.addEventListener("pointermove", readAtPointer);
  svg.addEventListener("pointerleave", (event) => {
    if (event.pointerType === "mouse") read(); // a finger has to be lifted to see the values
  });
  svg.addEventListener("focus", () => read(place));
  svg.addEventListener("blur", () => read());
  svg.addEventListener("keydown", (event) => {
    const next = placeAfterKey(event, place, steps.length);
    if (next !== undefined) read(next);
  });
  read();
}

function chart(title, lines) {
  const scale = scaleFor(lines);
  const slider = { role: "slider", tabindex: 0, "aria-valuemin": 0, "aria-valuemax": scale.lastStep };
  const svg = make(
    "svg",
    { viewBox: `0 0 ${FRAME.width} ${FRAME.height}`, "aria-label": `${title} by step`, ...slider },
    drawAxes(scale),
    lines.map((line) => drawLine(line, scale)),
    drawChanges(lines, scale),
  );
  const caption = make("figcaption", {}, title, make("small", {}));
  const figure = make("figure", {}, caption, svg, make("div", { class: "legend" }));
  makeReadable(figure, lines, scale);
  return figure;
}

// With one run, colours tell metrics apart. With several they tell runs apart.
function linesOf(run, names) {
  const { name: runName, curves, firstSteps } = data.runs[run];
  return names.filter((name) => Object.hasOwn(curves, name)).map((name, place) => {
    const [steps, values] = curves[name];
    const heldOut = isHeldOut(name);
    return {
      label: severalRuns ? runName + (heldOut ? " held-out" : "") : name.replace(/^reward\/|_seconds$/, ""),
      steps,
      firstSteps: Object.hasOwn(firstSteps, name) ? firstSteps[name] : steps,
      values,
      heldOut,
      colour: colour(severalRuns ? run : place),
      run,
    };
  });
}

// One chart, or with several runs one for each metric.
function charts(title, names) {
  const metrics = [...new Set(names.map(trainingName))];
  if (severalRuns && metrics.length > 1) {
    return metrics.flatMap((metric) => charts(metric, names.filter((name) => trainingName(name) === metric)));
  }
  const lines = data.runs.flatMap((_, run) => linesOf(run, names));
  return lines.length ? [chart(title, lines)] : [];
}

function showCurves() {
  const left = new Set(data.runs.flatMap((run) => Object.keys(run.curves)));
  const hasOfflineRun = data.runs.some((run) => !run.curves.reward);
  for (const [title, pattern] of CHARTS) {
    const names = [...left].filter((name) => pattern.test(name)).sort((a, b) => isHeldOut(a) - isHeldOut(b));
    if (title === "Reward by part" && names.length < 2) continue; // a single part is the reward again
    if (title === "Loss" && !hasOfflineRun) continue; // a policy gradient's loss says little
    $("#curves").append(...charts(title, names));
    for (const name of names) left.delete(name);
  }

  function showOthers() {
    for (const metric of [...new Set([...left].map(trainingName))].sort()) {
      const names = [metric, `eval/${metric}`].filter((name) => left.has(name));
      $("#others section").append(...charts(metric, names));
    }
  }
  $("#others").addEventListener("toggle", showOthers, { once: true });
}

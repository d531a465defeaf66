// A group of samples on the page: its prompt and media, and a card for each sample. `filter` is from report_filters.js.

const groups = data.groups.map(([run, group]) => ({ ...group, run })).sort((a, b) => b.step - a.step || a.run - b.run);

const ABSENT = {
  entropy: "No entropy: its step did not pass it through the model.",
  advantages: "No advantage: it was not trained on in this step.",
};
const ENDINGS = { stop: "", length: "cut off", turns: "out of turns" };
const SHORT_ANSWER = 40; // characters; a group of such answers gets narrow cards
const fullShades = {};

const textOf = (turn) => turn.text ?? turn.tokens.join("");
const rewardsOf = (group) => group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
const missing = (text) => make("div", { class: "missing" }, text);

// The size at which a shade is full: all but a twentieth of the page's values lie below it.
function fullShade(shade) {
  if (!(shade in fullShades)) {
    const turns = groups.flatMap((group) => group.samples).flatMap((sample) => sample.turns);
    const values = turns.flatMap((turn) => turn[shade] ?? []).filter(Boolean);
    const sizes = Float32Array.from(values, Math.abs).sort();
    fullShades[shade] = sizes[Math.floor(0.95 * sizes.length)] ?? 1;
  }
  return fullShades[shade];
}

function tint(shade, value) {
  if (value === null) return "";
  let hue = "240 140 0";
  if (shade === "advantages") hue = value > 0 ? "31 160 84" : "220 52 44";
  const opacity = 0.55 * Math.min(1, Math.abs(value) / fullShade(shade));
  return `background: rgb(${hue} / ${opacity.toFixed(2)})`;
}

// `text` with the [start, end] ranges marked. The ranges count from `offset` characters before it.
function marked(text, ranges, offset = 0) {
  const nodes = [];
  let done = 0;
  for (const range of ranges) {
    const start = Math.max(0, range[0] - offset);
    const end = Math.min(text.length, range[1] - offset);
    if (start >= end) continue;
    nodes.push(text.slice(done, start), make("mark", {}, text.slice(start, end)));
    done = end;
  }
  return [...nodes, text.slice(done)];
}

// Media

function setZoom(zoomed) {
  $("#enlarged").classList.toggle("zoomed", zoomed);
  $("#zoom").textContent = zoomed ? "Fit to window" : "Zoom in";
}

function enlarge(picture) {
  $("#enlarged div").replaceChildren(picture.cloneNode());
  $("#zoom").onclick = () => setZoom(!$("#enlarged").classList.contains("zoomed"));
  setZoom(false);
  $("#enlarged").showModal();
}

function medium(name, source) {
  if (!Object.hasOwn(data.media, name)) return missing(`[${source} is left out of this page]`);
  const url = data.media[name];
  const kind = url.slice("data:".length, url.indexOf("/"));
  if (kind !== "image") return make(kind, { src: url, title: source, controls: "" });
  const picture = make("img", { src: url, title: source, alt: source });
  const button = make("button", { class: "enlarge", type: "button", "aria-label": `Enlarge ${source}` }, picture);
  button.onclick = () => enlarge(picture);
  return button;
}

// Tokens

// A number that is the same for all of a turn's tokens is given once.
function numberOf(turn, name, index) {
  const values = turn[name] ?? [];
  return values[values.length > 1 ? index : 0] ?? null;
}

function tokenSpans(turn, filter) {
  const ranges = filter.find(textOf(turn));
  let offset = 0;
  return turn.tokens.map((token, index) => {
    const entropy = rounded(numberOf(turn, "entropy", index));
    const advantage = rounded(numberOf(turn, "advantages", index));
    const style = tint(filter.shade, numberOf(turn, filter.shade, index));
    const attributes = { title: `entropy ${entropy}, advantage ${advantage}`, style };
    const span = make("span", attributes, marked(token, ranges, offset));
    offset += token.length;
    return span;
  });
}

// A mouse, a finger or the keyboard picks a token, and `readout` gives its numbers.
function tokenAnswer(turn, filter, readout) {
  const spans = tokenSpans(turn, filter);
  const [beforeGap, leftOut] = turn.gap;
  const answer = make(
    "div",
    { class: "text answer", tabindex: 0 },
    spans.slice(0, beforeGap),
    leftOut > 0 && missing(`[${counted(leftOut, "token")} left out]`),
    spans.slice(beforeGap),
  );
  let place = 0;

  function read(picked) {
    place = picked;
    answer.parentNode.querySelector(".current")?.classList.remove("current");
    spans[place].classList.add("current");
    const number = place + 1 + (place >= beforeGap ? leftOut : 0);
    readout.textContent = `Token ${number}, ${JSON.stringify(turn.tokens[place])}: ${spans[place].title}`;
  }

  answer.addEventListener("pointerover", (event) => {
    const pointed = spans.indexOf(event.target.closest("span"));
    if (pointed >= 0) read(pointed);
  });
  answer.addEventListener("focus", () => read(place));
  answer.addEventListener("keydown", (event) => {
    const next = placeAfterKey(event, place, spans.length);
    if (next === undefined) return;
    read(next);
    spans[next].scrollIntoView({ block: "nearest" });
  });
  return answer;
}

// Cards

function factsOf(sample) {
  const parts = Object.entries(sample.rewards).map(([name, value]) => `${name} ${rounded(value)}`);
  const facts = [
    counted(sample.length, "token"),
    ENDINGS[sample.finish_reason] ?? sample.finish_reason,
    sample.repetition && `${Math.round(100 * sample.repetition)}% repeated`,
    sample.reflections && counted(sample.reflections, "reflection"),
    ...(parts.length > 1 ? parts : []),
  ];
  return facts.filter(Boolean).join(" · ");
}

function sideOf(reward, average) {
  if (reward === null || Math.abs(reward - average) < 1e-9) return "";
  return reward > average ? "above" : "below";
}

function card(sample, average, filter) {
  const pictures = [...sample.previews];
  const readout = make("output", { class: "readout" });
  const turns = sample.turns.map((turn) => {
    if (turn.tokens) return tokenAnswer(turn, filter, readout);
    const text = marked(turn.text, filter.find(turn.text));
    if (turn.role === "assistant") return make("div", { class: "text answer" }, text);
    const observed = pictures.splice(0, turn.pictures).map((name) => medium(name, "a picture"));
    return make("div", { class: "text observation" }, `${turn.role}: `, text, observed);
  });
  const reward = sample.reward === null ? "Unscored" : `Reward ${rounded(sample.reward)}`;
  const spoken = sample.turns.find((turn) => turn.tokens);
  const unshaded = filter.shade && !spoken?.[filter.shade];
  return make(
    "div",
    { class: `sample ${sideOf(sample.reward, average)}` },
    make("b", {}, filter.byReward ? make("mark", {}, reward) : reward),
    make("small", {}, factsOf(sample)),
    turns,
    Object.entries(sample.extras).map(([name, value]) => make("small", {}, `${name}: ${value}`)),
    unshaded && missing(spoken ? ABSENT[filter.shade] : "Its tokens were not recorded, so it is not shaded."),
    readout,
  );
}

// Groups

function question(group, filter) {
  const prompt = make("div", { class: "text" }, marked(group.prompt, inOwnText(group, filter.find(group.prompt))));
  const reference = group.reference && make("p", {}, make("small", {}, "Reference: "), group.reference);
  const media = group.sources.map((source, index) => medium(group.previews[index], source));
  return make("div", { class: "question" }, media, make("div", {}, prompt, reference));
}

function groupBody(group, samples, filter) {
  const average = mean(rewardsOf(group));
  const rank = (sample) => sample.reward ?? -Number.MAX_VALUE;
  const cards = samples.toSorted((a, b) => rank(b) - rank(a)).map((sample) => card(sample, average, filter));
  const isShort = ({ turns }) => turns.length === 1 && textOf(turns[0]).length < SHORT_ANSWER;
  return make(
    "div",
    {},
    question(group, filter),
    make("div", { class: "samples", style: `--width: ${samples.every(isShort) ? 9 : 18}rem` }, cards),
    samples.length < group.size && missing(`${samples.length} of the group's ${group.size} samples are shown.`),
  );
}

function rewardSummary(group) {
  const rewards = rewardsOf(group);
  if (!rewards.length) return "unscored";
  const low = Math.min(...rewards);
  const high = Math.max(...rewards);
  return `reward ${rounded(mean(rewards))} (${low === high ? "all equal" : `${rounded(low)} to ${rounded(high)}`})`;
}

// A long prompt or answer scrolls inside its box, where a match could lie out of sight.
function scrollToMatches(node) {
  const boxes = [...node.querySelectorAll(".question .text, .sample")];
  const tops = boxes.map((box) => box.querySelector(".text mark")?.offsetTop ?? 0);
  boxes.forEach((box, index) => {
    box.scrollTop = tops[index] - box.clientHeight / 2;
  });
}

// Adds the group to the page. Its tokens and media are built only while it is open.
function showGroup(group, samples, filter) {
  const summary = make(
    "summary",
    {},
    severalRuns && make("b", { class: "run", style: `--colour: ${colour(group.run)}` }, data.runs[group.run].name),
    make("b", {}, `Step ${group.step}`),
    make("span", {}, rewardSummary(group)),
    make("small", { class: "asked" }, `row ${group.row} · ${group.label}`),
  );
  const node = $("#groups").appendChild(make("details", { class: "group" }, summary));

  function update() {
    if (!filter.searches) group.open = node.open;
    if (!node.open) {
      summary.nextSibling?.remove();
    } else if (!summary.nextSibling) {
      node.append(groupBody(group, samples, filter));
      scrollToMatches(node);
    }
  }
  node.open = filter.searches || Boolean(group.open);
  node.addEventListener("toggle", update);
  update();
}

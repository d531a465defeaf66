// Which groups are listed. The filters are kept in the page's address, so a reload, the Back button and a link keep them.

const form = $("#filters");
const DEFAULTS = { run: "", step: "", least: "", most: "", text: "", shade: "entropy" };
const GROUPS_AT_ONCE = 40;
const OPEN_TOKENS_AT_ONCE = 30000; // each is an element, and many more would make typing slow

// The [start, end] ranges at which `wanted` occurs in a text, in any case.
function finder(wanted) {
  if (!wanted) return () => [];
  const pattern = new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
  return (text) => Array.from(text.matchAll(pattern), (match) => [match.index, match.index + match[0].length]);
}

function currentFilter() {
  const values = Object.fromEntries(new FormData(form));
  const byReward = Boolean(values.least || values.most);
  return { ...values, byReward, searches: byReward || Boolean(values.text), find: finder(values.text) };
}

function hasWantedReward({ reward }, { byReward, least, most }) {
  if (!byReward) return true;
  return reward !== null && (!least || reward >= Number(least)) && (!most || reward <= Number(most));
}

function matchingSamples(group, filter) {
  if (filter.run && data.runs[group.run].name !== filter.run) return [];
  if (filter.step && String(group.step) !== filter.step) return [];
  const samples = group.samples.filter((sample) => hasWantedReward(sample, filter));
  if (!filter.text || inOwnText(group, filter.find(group.prompt)).length) return samples;
  return samples.filter((sample) => sample.turns.some((turn) => filter.find(textOf(turn)).length));
}

function showCount(found, filter) {
  const samples = found.reduce((sum, match) => sum + match.samples.length, 0);
  const inSharedText = groups.some((group) => {
    const ranges = filter.find(group.prompt);
    return ranges.length > inOwnText(group, ranges).length;
  });
  const note = inSharedText ? " Matches in text that every prompt has, such as a system prompt, do not count." : "";
  $("#count").textContent = `Found ${counted(samples, "sample")} in ${counted(found.length, "group")}.${note}`;
}

function showShadeScale(shade) {
  const shares = { entropy: [0, 0.5, 1], advantages: [-1, 0, 1] }[shade] ?? [];
  const values = shares.map((share) => share * fullShade(shade));
  $("#scale").replaceChildren(...values.map((value) => make("span", { style: tint(shade, value) }, rounded(value))));
}

// Takes the next groups off `waiting`, and adds them to the page.
function showMore(waiting, filter) {
  let openTokens = 0;
  for (let shown = 0; waiting.length && shown < GROUPS_AT_ONCE && openTokens < OPEN_TOKENS_AT_ONCE; shown += 1) {
    const { group, samples } = waiting.shift();
    showGroup(group, samples, filter);
    if (filter.searches) openTokens += samples.reduce((sum, sample) => sum + sample.length, 0);
  }
  $("#more").hidden = !waiting.length;
  $("#more").textContent = `Show more (${counted(waiting.length, "group")} left)`;
}

function showGroups() {
  const filter = currentFilter();
  const found = groups
    .map((group) => ({ group, samples: matchingSamples(group, filter) }))
    .filter((match) => match.samples.length);
  showCount(found, filter);
  showShadeScale(filter.shade);
  $("#groups").replaceChildren();
  $("#more").onclick = () => showMore(found, filter);
  showMore(found, filter);
}

function storeFilters() {
  const changed = [...new FormData(form)].filter(([name, value]) => value !== DEFAULTS[name]);
  history.replaceState(null, "", `#${new URLSearchParams(changed)}`);
}

function addOption(select, value) {
  const known = [...select.options].some((option) => option.value === value);
  if (!known) select.append(make("option", { value }, value));
}

function restoreFilters() {
  const stored = new URLSearchParams(location.hash.slice(1));
  // A page that was rewritten since may no longer hold the step. It then finds nothing, and shows why.
  for (const name of ["run", "step"]) addOption(form.elements[name], stored.get(name) ?? "");
  for (const [name, value] of Object.entries(DEFAULTS)) form.elements[name].value = stored.get(name) ?? value;
  showGroups();
}

function showSamples() {
  data.runs.forEach(({ name }, run) => {
    addOption(form.elements.run, name);
    describePrompts(groups.filter((group) => group.run === run));
  });
  for (const group of groups) addOption(form.elements.step, String(group.step));
  const telling = groups.slice(0, 8).find((group) => new Set(rewardsOf(group)).size > 1) ?? groups[0];
  if (telling) telling.open = true;
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    storeFilters();
    showGroups();
  });
  window.addEventListener("hashchange", restoreFilters);
  restoreFilters();
}

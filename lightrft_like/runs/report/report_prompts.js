// What tells a run's prompts apart. A prompt is rendered text, so its system prompt, worked examples and template
// tokens are known by this: every prompt of the run has them.

const TAG = /<[^<>\s]*>/;
const LINE_BREAK_OR_TAG = new RegExp(`(\n|${TAG.source})`);
const LABEL_CHARACTERS = 110;
const LABEL_CONTEXT = 40; // characters before the place where a label first differs from all others

// A prompt's lines, tags and line breaks, each as {text, start, end}.
function piecesOf(prompt) {
  let end = 0;
  return prompt.split(LINE_BREAK_OR_TAG).filter(Boolean).map((text) => {
    end += text.length;
    return { text, start: end - text.length, end };
  });
}

function wordsOf(pieces) {
  const texts = pieces.map((piece) => piece.text).filter((text) => !TAG.test(text));
  return texts.join(" ").replace(/\s+/g, " ").trim();
}

// The part of `words` around the place where it stops being like any other. The most alike are its sorted neighbours.
function excerpt(words, sorted) {
  if (words.length <= LABEL_CHARACTERS) return words;
  const index = sorted.indexOf(words);
  const alike = [sorted[index - 1], sorted[index + 1]].filter(Boolean).map((other) => sharedStart([words, other]));
  const place = alike.length ? Math.max(...alike) : words.length;
  const start = clamp(place - LABEL_CONTEXT, 0, words.length - LABEL_CHARACTERS);
  const end = start + LABEL_CHARACTERS;
  return (start > 0 ? "…" : "") + words.slice(start, end) + (end < words.length ? "…" : "");
}

// Gives each group of one run `ownPieces`, the pieces of its prompt that not all prompts have, and a `label`.
function describePrompts(groups) {
  const pieces = new Map(groups.map((group) => [group.prompt, piecesOf(group.prompt)]));
  const textSets = [...pieces.values()].map((own) => new Set(own.map((piece) => piece.text)));
  const isOwn = (piece) => !textSets.every((texts) => texts.has(piece.text));
  for (const group of groups) group.ownPieces = pieces.get(group.prompt).filter(isOwn);
  const words = groups.map((group) => wordsOf(group.ownPieces) || wordsOf(pieces.get(group.prompt)));
  const sorted = [...new Set(words)].sort();
  groups.forEach((group, index) => {
    group.label = excerpt(words[index], sorted);
  });
}

// Of the [start, end] ranges in a group's prompt, those that reach into text of its own.
function inOwnText(group, ranges) {
  return ranges.filter(([start, end]) => group.ownPieces.some((piece) => start < piece.end && piece.start < end));
}

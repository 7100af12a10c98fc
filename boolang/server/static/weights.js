// The places in a source where a weight stands, or could.

const LONGEST_LABEL = 100; // characters

/**
 * Each is {label, start, end, sign, text}: the source from start to end is `sign + text`. The
 * right side of a `~` that has no weight is listed too, with no width and the text "1".
 */
export function findWeights(source, tokens, operators) {
  if (operators.includes("/")) return []; // that dialect has none
  const weights = [];
  const groups = [];
  let operand = { start: tokens[0]?.kind === "header" ? tokens[0].end : 0, operator: "" };
  const add = (start, end, sign, text) => {
    const written = shortened(source.slice(operand.start, start).replace(/\\#.*/g, "").trim());
    const label = `${operand.operator} ${written || "(empty)"}${sign === "\\^" ? " ^" : ""}`.trim();
    weights.push({ label, start, end, sign, text });
    operand.hasWeight = true;
  };
  const endOperand = (place) => {
    if (operand.operator === "~" && !operand.hasWeight) add(place, place, "\\:", "1");
  };
  for (const { kind, start, end } of tokens) {
    const text = source.slice(start, end);
    if (kind === "weight") {
      add(start, end, text.slice(0, 2), text.slice(2));
    } else if (kind === "operator") {
      endOperand(start);
      operand = { start: end, operator: text };
    } else if (text === "{") {
      groups.push(operand);
      operand = { start: end, operator: "" };
    } else if (text === "}" && groups.length) {
      endOperand(start);
      operand = groups.pop();
    }
  }
  endOperand(endOfText(source, tokens));
  return weights;
}

/** An operand may be a whole document. Its first and last words are enough to know it by. */
function shortened(text) {
  const characters = [...text];
  if (characters.length <= LONGEST_LABEL) return text;
  return characters.toSpliced(LONGEST_LABEL / 2, characters.length - LONGEST_LABEL, " … ").join("");
}

/** Before the comments and newlines that a file drops from its end. */
function endOfText(source, tokens) {
  const comments = new Map(tokens.filter(({ kind }) => kind === "comment").map((each) => [each.end, each.start]));
  let end = source.length;
  while (comments.has(end) || source[end - 1] === "\n") end = comments.get(end) ?? end - 1;
  return end;
}

/** The name of the parameter that a weight is, if it is one. */
export const paramOf = ({ text }) => text.match(/^\\\((.+)\)$/)?.[1];

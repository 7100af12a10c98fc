// The lexer's rules again, so that colours follow each key press without a round trip.
// tests/server/playground/test_editor.py holds them to the real lexer on generated programs.

const HEADER = /^\s*\+\+\+[ \t]*\n(?:[^\n]*\n)*?[ \t]*\+\+\+[ \t]*(?:\n|$)/;
const PARAM = String.raw`\\\([\p{L}\p{Nl}\p{No}_][\p{L}\p{N}_]*\)`;
export const NUMBER = String.raw`(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?`;

/** Every stretch of the source that is not plain text, as {kind, start, end}. */
export function tokens(source, operators) {
  const symbols = operators.replace("^", "\\^");
  const rules = {
    comment: String.raw`\\#[^\n]*\n?|\\\n`,
    param: PARAM,
    role: String.raw`\\@(?:system|user|assistant)(?![\p{L}\p{N}_])[ \n]?`,
    directive: String.raw`\\\[[^\]\n]*\]`,
    escape: String.raw`\\[\\{}${symbols}]`,
    // A wrong or missing number counts too, so that its field stays while it is typed in.
    weight: String.raw`\\:auto(?![\p{L}\p{N}_])|\\[:^](?:-?${NUMBER}|${PARAM})?`,
    brace: "[{}]",
    operator: `[${symbols}]`,
  };
  const groups = Object.entries(rules).map(([kind, rule]) => `(?<${kind}>${rule})`);
  const pattern = new RegExp(groups.join("|"), "gu");
  pattern.lastIndex = source.match(HEADER)?.[0].length ?? 0;
  const found = Array.from(source.matchAll(pattern), (match) => ({
    kind: Object.keys(rules).find((kind) => match.groups[kind]),
    start: match.index,
    end: match.index + match[0].length,
  }));
  return pattern.lastIndex ? [{ kind: "header", start: 0, end: pattern.lastIndex }, ...found] : found;
}

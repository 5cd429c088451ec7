// The Markdown that chat models write, as DOM nodes. HTML stays text, and an image is only a link.
import { element } from "./shared.js";

const MAX_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|~#<>])/,
    /(?<ticks>`{1,3})(?<code>.+?)\k<ticks>/,
    /\*\*(?<strong>\S.*?)\*\*(?!\*)/,
    /~~(?<del>\S.*?)~~/,
    /(?<![\w*])(?<star>[*_])(?<em>[^\s*_](?:.*?[^\s*_])??)\k<star>(?![\w*])/,
    /!?\[(?<label>[^[\]\n]*)\]\((?<url>https?:\/\/[^\s)]+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function spans(text, depth) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let position = 0;
  for (const match of text.matchAll(SPAN)) {
    const { escaped, code, label, url } = match.groups;
    const style = ["strong", "del", "em"].find((name) => match.groups[name]);
    nodes.push(text.slice(position, match.index));
    if (style) nodes.push(element(style, {}, spans(match.groups[style], depth + 1)));
    else if (url) nodes.push(element("a", { href: url, title: url, target: "_blank", rel: "noreferrer" }, [label || url]));
    else nodes.push(escaped ?? element("code", {}, [code]));
    position = match.index + match[0].length;
  }
  return [...nodes, text.slice(position)];
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const start = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(start, at);
  };
  const indent = (line) => line.search(/[^ ]|$/);
  const dedent = (line, width) => line.slice(Math.min(width, indent(line)));
  const isTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim(), depth))));
  };

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (!line.trim()) {
      at++;
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((next) => !next.trim().startsWith(match[1])).map((next) => dedent(next, indent(line)));
      nodes.push(element("pre", {}, [element("code", {}, [code.join("\n")])]));
      at++;
    } else if ((match = HEADING.exec(line))) {
      nodes.push(element(`h${match[1].length}`, {}, spans(match[2], depth)));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((next) => next.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      const start = parseInt(match[2]);
      const tag = Number.isNaN(start) ? "ul" : "ol";
      if (nodes.at(-1)?.localName !== tag) nodes.push(element(tag, tag === "ol" ? { start } : {}));
      at++;
      const rest = takeWhile((next) => !next.trim() || indent(next) > match[1].length);
      const inner = [line.slice(match[0].length), ...rest.map((next) => dedent(next, match[0].length))];
      nodes.at(-1).append(element("li", {}, blocks(inner, depth + 1)));
    } else if (isTable()) {
      at += 2;
      const body = takeWhile((next) => next.includes("|")).map((next) => row(next, "td"));
      nodes.push(element("table", {}, [row(line, "th"), ...body]));
    } else {
      const opensBlock = (next) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(next));
      const text = takeWhile((next) => next.trim() && !opensBlock(next) && !isTable());
      nodes.push(element("p", {}, spans(text.join("\n"), depth)));
    }
  }
  return nodes;
}

// Blocks that have not changed stay in place, so that text can be selected while the reply grows.
export function render(target, text) {
  const nodes = blocks(text.split(/\r?\n/), 0);
  let same = 0;
  while (nodes[same]?.isEqualNode(target.children[same] ?? null)) same++;
  while (target.children.length > same) target.lastChild.remove();
  for (const node of nodes.slice(same)) target.append(node);
}

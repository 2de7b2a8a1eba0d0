// Shows the Markdown that chat models write. It only makes elements of its own and puts the model's
// words into text nodes, so HTML in an answer stays text. Links and images stay text too.

const FENCE = /^(\s*)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^#{1,6} +(.*)$/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +(.*)$/;
const TABLE_RULE = /^\|[ :|-]*$/;
// Code, bold or italic. A star that touches a word from outside is taken for multiplication.
const SPAN = /`([^`\n]+)`|(?<![\w*)])(\*\*?)(?=[^\s*])([^*\n]*[^\s*])\2(?![\w*])/g;

function element(tag, ...children) {
  const node = document.createElement(tag);
  for (const child of children.flat()) node.append(child);
  return node;
}

function spans(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const [whole, code, stars, inner] = match;
    nodes.push(text.slice(end, match.index));
    nodes.push(code ? element("code", code) : element(stars === "*" ? "em" : "strong", spans(inner)));
    end = match.index + whole.length;
  }
  return [...nodes, text.slice(end)];
}

// Each reader takes one block off the end of `lines`, which are in reverse order.

function takeWhile(lines, test) {
  const taken = [];
  while (lines.length > 0 && test(lines.at(-1))) taken.push(lines.pop());
  return taken;
}

// A block that is still being written has no closing fence yet.
function readCode(lines) {
  const [, indent, fence, language] = lines.pop().match(FENCE);
  const closes = (line) => line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const code = takeWhile(lines, (line) => !closes(line))
    .map((line) => (line.startsWith(indent) ? line.slice(indent.length) : line))
    .join("\n");
  lines.pop();
  const copy = element("button", "Copy");
  copy.hidden = !navigator.clipboard; // Browsers offer it only on HTTPS and on loopback.
  copy.onclick = () => navigator.clipboard.writeText(code);
  const caption = element("figcaption", element("span", language.trim()), copy);
  return element("figure", caption, element("pre", element("code", code)));
}

function readList(lines) {
  const [, indent, numbered] = lines.at(-1).match(ITEM);
  const list = element(numbered ? "ol" : "ul");
  for (let item; (item = lines.at(-1)?.match(ITEM)); ) {
    const [, depth, number, text] = item;
    if (depth.length > indent.length) {
      list.lastChild.append(readList(lines));
      continue;
    }
    if (depth.length < indent.length || !number !== !numbered) break;
    lines.pop();
    list.append(element("li", spans(text)));
    if (number) list.lastChild.value = number;
  }
  return list;
}

function startsTable(lines) {
  return lines.at(-1).startsWith("|") && TABLE_RULE.test(lines.at(-2) ?? "");
}

function readTable(lines) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, spans(cell.trim().replaceAll("\\|", "|")))));
  };
  const [head, , ...body] = takeWhile(lines, (line) => line.startsWith("|"));
  return element("table", row(head, "th"), body.map((line) => row(line, "td")));
}

function readParagraph(lines) {
  const goesOn = (line) =>
    line.trim() && !startsTable(lines) && ![FENCE, HEADING, ITEM].some((start) => start.test(line));
  return element("p", spans([lines.pop(), ...takeWhile(lines, goesOn)].join("\n")));
}

function readBlock(lines) {
  const line = lines.at(-1);
  if (FENCE.test(line)) return readCode(lines);
  if (HEADING.test(line)) return element("h2", spans(lines.pop().match(HEADING)[1]));
  if (ITEM.test(line)) return readList(lines);
  return startsTable(lines) ? readTable(lines) : readParagraph(lines);
}

// Makes `container` show `text`. Blocks that have not changed stay in place, so that a selection
// survives while the answer grows.
export function showMarkdown(container, text) {
  const lines = text.split(/\r?\n/).reverse();
  const isBlank = (line) => !line.trim();
  let count = 0;
  for (takeWhile(lines, isBlank); lines.length > 0; takeWhile(lines, isBlank)) {
    const block = readBlock(lines);
    const shown = container.children[count++];
    if (!shown) container.append(block);
    else if (!shown.isEqualNode(block)) shown.replaceWith(block);
  }
  while (container.children.length > count) container.lastChild.remove();
}

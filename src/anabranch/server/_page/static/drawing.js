// Draws the graph, or one of its subgraphs, and marks the nodes that run or have run.

import { $, el, set, svg, write } from "./dom.js";
import { END, HEIGHT, layOut, START } from "./layout.js";
import { brief } from "./values.js";

const LABELS = new Map([[START, "start"], [END, "end"]]);
const labelOf = (name) => LABELS.get(name) ?? brief(name, 28);

export class Drawing {
  #nodes = new Map();
  #path = "";

  constructor(outline, onChange) {
    $("graph-section").hidden = !outline?.nodes.length;
    if (!outline) return;
    const outlines = new Map(withSubgraphs("", outline));
    const options = [...outlines.keys()].map((value) => el("option", { value }, value.slice(1) || "The whole graph"));
    $("subgraphs").replaceChildren(...options);
    $("subgraphs").hidden = outlines.size < 2;
    $("subgraphs").onchange = ({ target }) => {
      this.#draw(target.value, outlines.get(target.value));
      onChange();
    };
    this.#draw("", outline);
  }

  show({ run, running, stored }) {
    const tasks = Map.groupBy(run?.spans.filter(({ kind }) => kind === "task") ?? [], ({ path }) => path);
    for (const [name, { node, count }] of this.#nodes) {
      const own = tasks.get(`${this.#path}/${name}`) ?? [];
      const latest = own.find(({ status }) => status === "started") ?? own.at(-1);
      const isNext = !this.#path && !run?.logged && stored?.next.includes(name);
      set(node, "data-status", latest ? run.statusOf(latest) : isNext ? (running ? "started" : "interrupted") : null);
      write(count, own.length > 1 ? `×${own.length}` : "");
    }
  }

  #draw(path, { nodes, edges, subgraphs }) {
    const { width, height, boxes, routes } = layOut(nodes, edges, (name) => 7.3 * labelOf(name).length + 28);
    const tip = { id: "tip", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto-start-reverse" };
    const about = routes.map(({ from, to }) => `${labelOf(from)} to ${labelOf(to)}`).join(", ");
    this.#path = path;
    this.#nodes = new Map([...boxes].map(([name, box]) => [name, nodeView(box, Object.hasOwn(subgraphs, name))]));
    $("drawing").replaceChildren(
      svg(
        "svg",
        { width, height, viewBox: `${-width / 2} 0 ${width} ${height}`, role: "img", "aria-label": `Edges: ${about}` },
        svg("marker", tip, svg("path", { d: "M0 0L8 4L0 8z" })),
        routes.map((route) => edgeView(route, routes)),
        [...this.#nodes.values()].map(({ node }) => node),
      ),
    );
  }
}

function* withSubgraphs(path, outline) {
  yield [path, outline];
  for (const [name, inner] of Object.entries(outline.subgraphs)) yield* withSubgraphs(`${path}/${name}`, inner);
}

function nodeView({ name, x, y, width }, isSubgraph) {
  const count = svg("text.count", { x: width / 2 + 2, y: -HEIGHT / 2 });
  const frame = (shift) =>
    svg("rect", { x: shift - width / 2, y: shift - HEIGHT / 2, width, height: HEIGHT, rx: LABELS.has(name) ? HEIGHT / 2 : 7 });
  const attributes = { transform: `translate(${x} ${y})`, "data-node": name };
  const parts = [isSubgraph && frame(3), frame(0), svg("text", labelOf(name)), count, svg("title", name)];
  return { count, node: svg(LABELS.has(name) ? "g.node.terminal" : "g.node", attributes, parts) };
}

function edgeView({ from, to, choice, back, points }, routes) {
  const twoWay = routes.some((other) => other.from === to && other.to === from);
  const d = from === to ? loop(points[0]) : curve(points, twoWay ? (back ? -9 : 9) : 0);
  return svg(choice ? "path.edge.choice" : "path.edge", { d, [back ? "marker-start" : "marker-end"]: "url(#tip)" });
}

const loop = ({ x, y, width }) => `M${x + width / 2} ${y - 6}c22 -12 22 24 0 12`;

function curve(points, shift) {
  // An edge leaves a box on the side that faces where it goes, so that edges do not share a spot.
  const port = (box, toward) => box.x + shift + Math.max(-box.width / 4, Math.min(box.width / 4, (toward.x - box.x) / 3));
  return points.slice(1).map((below, at) => {
    const above = points[at];
    const [x1, y1, x2, y2] = [port(above, below), above.y + HEIGHT / 2, port(below, above), below.y - HEIGHT / 2];
    return `${at ? "L" : "M"}${x1} ${y1}C${x1} ${y1 + 14} ${x2} ${y2 - 18} ${x2} ${y2}`;
  }).join("");
}

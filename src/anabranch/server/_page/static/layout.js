// Places a graph's nodes in rows, top to bottom. It knows nothing of the document.
//
// An edge that closes a loop is turned round, which leaves no cycle. A node's row is then its
// longest path from the top. An edge gets a waypoint in each row that it crosses, so it passes
// between the nodes there.

export const START = "__start__";
export const END = "__end__";
export const HEIGHT = 28;
const [ROW, GAP, MARGIN] = [58, 22, 24];

/** Gives `{width, height, boxes, routes}`. A route has its edge and the points on it, top first. */
export function layOut(nodes, edges, widthOf) {
  const ends = edges.some(([, to]) => to === END) ? [END] : [];
  const boxes = new Map([START, ...nodes, ...ends].map((name) => [name, { name, width: widthOf(name), row: 0, above: [] }]));
  const drawn = edges.filter(([from, to]) => boxes.has(from) && boxes.has(to));
  const order = topFirst([...boxes.keys()], Map.groupBy(drawn, ([from]) => from));
  const routes = drawn.map(([from, to, choice]) => {
    const back = order.get(from) > order.get(to);
    return { from, to, choice, back, points: (back ? [to, from] : [from, to]).map((name) => boxes.get(name)) };
  });
  const down = routes.filter(({ from, to }) => from !== to);
  down.sort((a, b) => order.get(a.points[0].name) - order.get(b.points[0].name));
  for (const { points: [top, bottom] } of down) bottom.row = Math.max(bottom.row, top.row + 1);
  const rows = [];
  for (const box of boxes.values()) {
    if (box.name !== START) box.row ||= 1;
    (rows[box.row] ??= []).push(box);
  }
  for (const { points } of down) {
    for (let row = points[0].row + 1; row < points.at(-1).row; row++) {
      points.splice(-1, 0, { width: 0, row, above: [] });
      (rows[row] ??= []).push(points.at(-2));
    }
    points.slice(1).forEach((point, at) => point.above.push(points[at]));
  }
  const width = Math.max(...rows.map(place).filter(Boolean)) + 2 * MARGIN;
  return { width, height: (rows.length - 1) * ROW + HEIGHT + 8, boxes, routes };
}

/** Each name's place in reverse postorder, in which only a loop's last edge points backwards. */
function topFirst(names, edgesFrom) {
  const [seen, finished] = [new Set(), []];
  const visit = (name) => {
    if (seen.has(name)) return;
    seen.add(name);
    for (const [, to] of edgesFrom.get(name) ?? []) visit(to);
    finished.push(name);
  };
  names.forEach(visit);
  return new Map(finished.reverse().map((name, at) => [name, at]));
}

/** Centres a row on x = 0, each box near those that lead to it. Gives the row's width. */
function place(row, number) {
  const pull = ({ above }) => above.reduce((sum, box) => sum + box.x, 0) / (above.length || 1);
  row.sort((a, b) => pull(a) - pull(b));
  const width = row.reduce((sum, box) => sum + box.width + GAP, -GAP);
  let left = -width / 2;
  for (const box of row) {
    Object.assign(box, { x: left + box.width / 2, y: number * ROW + HEIGHT / 2 + 4 });
    left += box.width + GAP;
  }
  return width;
}

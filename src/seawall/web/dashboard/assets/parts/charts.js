// Charts are drawn in a box of 100 by 100 that stretches to fit.

import { h } from "../core/dom.js";
import { formatDuration, rounded } from "../core/format.js";
import { timeline } from "./timeline.js";

const percent = (fraction) => `${(100 * fraction).toFixed(2)}%`;

/** A round number at or above `value` whose half is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value);
}

/** Stacks `layers` of { tone, points }. The top of the chart is `top`, unless they reach higher. */
export function stacked(layers, label, { top = 0, grid = [100] } = {}) {
  let floor = layers[0].points.map(([time]) => [time, 0]);
  const bands = layers.map(({ tone, points }) => {
    const lower = floor;
    floor = lower.map(([time, base], index) => [time, base + points[index][1]]);
    return { tone, lower, upper: floor };
  });
  const highest = Math.max(0, ...floor.map(([, value]) => value));
  if (!top || highest > top) top = ceiling(highest);
  const at = ([time, value]) =>
    `${(100 * timeline.place(time)).toFixed(2)},${(100 - (100 * value) / top).toFixed(2)}`;

  function draw({ tone, lower, upper }) {
    const thick = (index) => upper[index]?.[1] > lower[index]?.[1];
    if (!upper.some((_, index) => thick(index))) return null;
    // Where a layer is empty, its edge would hide the colour of the one below.
    const edge = upper.map(
      (point, index) => (index && (thick(index) || thick(index - 1)) ? "L" : "M") + at(point),
    );
    const outline = [...upper, ...lower.toReversed()].map(at).join("L");
    return [
      h(`path.area.${tone}`, { d: `M${outline}Z` }),
      h(`path.edge.${tone}`, { d: edge.join("") }),
    ];
  }

  const box = {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": label,
  };
  const lines = h("path.grid", { d: grid.map((y) => `M0,${y}H100`).join("") });
  return { top, chart: h("svg.chart", box, lines, bands.map(draw).reverse()) };
}

/** A large chart, with axes. */
export function plot(layers, label) {
  const { top, chart } = stacked(layers, label, { grid: [0, 50, 100] });
  const marks = (axis, labels) =>
    h(
      `div.soft.${axis}`,
      labels.map((each) => h("span", each)),
    );
  const ago = (length) => `${formatDuration(length)} ago`;
  return h(
    "div.plot",
    marks("y", [rounded(top), rounded(top / 2), "0"]),
    h("div.frame", chart),
    marks("x", [ago(timeline.length), ago(timeline.length / 2), "now"]),
  );
}

/** `parts` are { tone, from, to, title }, along a bar that runs from 0 to 1. */
export function bar(selector, parts, label, ...more) {
  function draw({ tone, from, to, title }) {
    const width = Math.max(to - from, 0.008);
    const box = { x: percent(Math.min(from, 1 - width)), width: percent(width), height: "100%" };
    return h(
      `rect.${tone}`,
      { ...box, rx: selector === "strip" ? 0 : 2 },
      title && h("title", title),
    );
  }
  return h(`svg.${selector}`, { role: "img", "aria-label": label }, parts.map(draw), more);
}

/** A share from 0 to 1, with a mark at the share where something happens. */
export function meter(tone, share, mark, label) {
  const tick = h("rect.mark", { x: percent(mark), y: "-50%", width: 1.5, height: "200%" });
  return bar("meter", share > 0 ? [{ tone, from: 0, to: Math.min(share, 1) }] : [], label, tick);
}

// The history behind the charts: a sample of every number at each poll since the page was opened.

import { sum } from "../core/format.js";

const KEPT_SECONDS = 3600;
const POINTS = 120;
// Nothing is known about a longer time without samples, as while the tab was hidden.
const MAX_GAP_SECONDS = 15;
/** The rates that are shown as numbers are averages over this many seconds. */
export const RATE_SECONDS = 5;

function rateBetween(start, end, keys) {
  // A counter that decreased was reset, and a new counter has no rate yet.
  const rises = keys.map((key) => Math.max(0, end.values.get(key) - start.values.get(key)) || 0);
  return sum(rises) / (end.time - start.time);
}

class Timeline {
  samples = [];
  /** How many seconds the charts show. */
  window = 120;

  /** `values` maps a key to a counter, a gauge or a state. */
  add(time, values) {
    if (time <= this.now) return;
    this.samples.push({ time, values });
    // Beyond the shortest window no chart can show every second, so most samples are dropped.
    let kept = -Infinity;
    this.samples = this.samples.filter((sample) => {
      const age = time - sample.time;
      if (age > KEPT_SECONDS || (age > 130 && sample.time - kept < 5)) return false;
      kept = sample.time;
      return true;
    });
  }

  get now() {
    return this.samples.at(-1)?.time ?? 0;
  }

  /** The length of the time axis, which grows with what there is to show. */
  get length() {
    return Math.min(this.window, Math.max(30, this.now - this.samples[0].time));
  }

  /** Where a time falls on the axis, from 0 to 1. */
  place(time) {
    return Math.max(0, 1 - (this.now - time) / this.length);
  }

  get shown() {
    return this.samples.filter((sample) => sample.time >= this.now - this.length);
  }

  /** Returns the [time, value] points of a gauge. */
  levels(key) {
    return this.shown.map(({ time, values }) => [time, values.get(key) ?? 0]);
  }

  /** Returns the [time, rate] points of a sum of counters, smoothed over a few seconds. */
  rates(keys) {
    const { samples } = this;
    const smoothing = Math.max(2.5, (2 * this.length) / POINTS);
    const points = [];
    for (let at = 1, from = 0; at < samples.length; at++) {
      while (samples[at].time - samples[from + 1].time >= smoothing) from++;
      const [start, end] = [samples[from], samples[at]];
      if (end.time < this.now - this.length) continue;
      points.push([end.time, rateBetween(start, end, keys)]);
    }
    return points;
  }

  /** Returns the rate of a sum of counters over the last `RATE_SECONDS`. */
  rate(keys) {
    const start =
      this.samples.findLast(({ time }) => time <= this.now - RATE_SECONDS) ?? this.samples[0];
    return rateBetween(start, this.samples.at(-1), keys) || 0;
  }

  /** Returns the intervals in which `key` kept one value. */
  stretches(key) {
    const found = [];
    for (const { time, values } of this.shown) {
      const last = time - found.at(-1)?.end <= MAX_GAP_SECONDS ? found.at(-1) : null;
      if (last) last.end = time;
      if (last?.value !== values.get(key))
        found.push({ value: values.get(key), start: time, end: time });
    }
    return found.filter((stretch) => stretch.value);
  }
}

export const timeline = new Timeline();

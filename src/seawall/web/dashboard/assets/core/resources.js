// Loads and polls what the page shows. A resource is the latest reply to one GET request.
//
// A view calls `load` while it is drawn. A resource that the latest drawing did not ask for is
// dropped, so only the visible view polls. A hidden tab does not poll at all.

import { queryString } from "./address.js";
import { request } from "./api.js";
import { redraw } from "./dom.js";

const DEFAULT_INTERVAL_MS = 5000;
// Data is stale if a poll is this late, for example because its request hangs.
const MAX_DELAY_MS = 8000;
// A search that examined more rows than this is too costly to repeat unasked.
const MAX_POLLED_ROWS = 1000;
// With this pause, a costly request that is repeated takes about 1% of a core.
const MS_PER_SCANNED_ROW = 2;
// With these statuses the actuator says that the data is gone, or is not for this token.
const DATA_WITHDRAWN = [401, 403, 404];

const resources = new Map();
let wanted = new Set();

class Resource {
  /** The latest good reply. It is kept when a later request fails, unless that withdraws it. */
  data = null;
  /** Why the latest request failed, or null. */
  error = null;
  /** When `data` arrived, in milliseconds since the epoch. */
  loadedAt = 0;
  #timer;
  #due = null;
  #request = null;
  #settledAt = 0;

  constructor(path) {
    this.path = path;
  }

  /** The milliseconds between requests. A costly one is repeated less often, or not at all. */
  get interval() {
    const { interval = DEFAULT_INTERVAL_MS, mustPoll = false } = this.options;
    const scanned = (!this.error && this.data?.scanned) || 0;
    if (scanned <= MAX_POLLED_ROWS) return interval;
    return mustPoll ? Math.max(interval, MS_PER_SCANNED_ROW * scanned) : Infinity;
  }

  get isPolled() {
    return this.interval < Infinity;
  }

  get isStale() {
    const isLate = Date.now() - this.loadedAt > this.interval + MAX_DELAY_MS;
    return this.data !== null && (this.error !== null || isLate);
  }

  /** Starts a request. The reply to an earlier one is then ignored. */
  async reload() {
    this.stop();
    const asked = (this.#request = request(this.path));
    const outcome = await asked.then(
      (data) => ({ data, error: null, loadedAt: Date.now() }),
      (error) => (DATA_WITHDRAWN.includes(error.status) ? { data: null, error } : { error }),
    );
    if (this.#request !== asked) return;
    Object.assign(this, outcome);
    [this.#request, this.#settledAt] = [null, Date.now()];
    if (!this.error) this.options.onData?.(this.data);
    redraw();
  }

  /** Sets the timer for the next request, unless one is under way. */
  schedule() {
    if (this.#request) return;
    const due = document.hidden ? null : this.#nextRequestAt();
    if (due === this.#due) return;
    this.stop();
    this.#due = due;
    if (due !== null) this.#timer = setTimeout(() => this.reload(), due - Date.now());
  }

  #nextRequestAt() {
    if (!this.#settledAt) return Date.now();
    return this.isPolled ? this.#settledAt + this.interval : null;
  }

  stop() {
    clearTimeout(this.#timer);
    [this.#request, this.#due] = [null, null];
  }
}

/**
 * Returns the resource of a GET request. The `options` are:
 *
 * - `interval`: the milliseconds between requests. With Infinity it is loaded only once.
 * - `mustPoll`: whether to go on polling even if the request is costly.
 * - `onData`: a function that is called with each reply.
 */
export function load(path, filter, options = {}) {
  const key = path + queryString(filter);
  if (!resources.has(key)) resources.set(key, new Resource(key));
  wanted.add(key);
  return Object.assign(resources.get(key), { options });
}

/** Calls `draw`, then polls the resources that it asked for and drops the others. */
export function withResources(draw) {
  wanted = new Set();
  draw();
  for (const [key, resource] of resources) {
    if (wanted.has(key)) {
      resource.schedule();
    } else {
      resource.stop();
      resources.delete(key);
    }
  }
}

export function reloadAll() {
  for (const resource of resources.values()) resource.reload();
}

/** Drops all data, so that what one token saw is not shown to the next. */
export const forgetAll = () => withResources(() => {});

// A run's timeline: one row for each step, undo and wait, with a bar for each attempt.

import { serviceTime } from "../core/clock.js";
import { h } from "../core/dom.js";
import { dotted, formatDuration, seconds, words } from "../core/format.js";
import { bar } from "./charts.js";

const OUTCOME_TONES = {
  succeeded: "good",
  granted: "good",
  received: "good",
  fired: "good",
  running: "other",
  waiting: "refused",
  postponed: "refused",
  pending: "idle",
  withdrawn: "idle",
};

// What a row is about, if it is not the step itself or the step's children.
const LANE_LABELS = { items: "input", timer: "sleep" };

export const outcomeTone = (outcome) => OUTCOME_TONES[outcome] ?? "bad";

export function gantt(attempts) {
  const now = serviceTime();
  const lanes = Map.groupBy(attempts, ({ about, name }) =>
    about === "step" || about === "children" ? name : `${name} (${LANE_LABELS[about] ?? about})`,
  );
  const end = (attempt) => (attempt.end ? seconds(attempt.end) : now);
  const moments = [...new Set(attempts.flatMap((each) => [seconds(each.start), end(each)]))].sort(
    (a, b) => a - b,
  );
  // Long intervals are compressed. Otherwise a wait of one day would hide the steps.
  let length = 0;
  const offsets = new Map(
    moments.map((time, index) => [
      time,
      (length += Math.log1p(time - (moments[index - 1] ?? time))),
    ]),
  );
  const place = (time) => offsets.get(time) / (length || 1);

  function lane([label, own]) {
    const parts = own.map((attempt) => ({
      tone:
        attempt.about === "undo" && attempt.outcome === "succeeded"
          ? "held"
          : outcomeTone(attempt.outcome),
      from: place(seconds(attempt.start)),
      to: place(end(attempt)),
      title: `${words(attempt.outcome)}, ${formatDuration(end(attempt) - seconds(attempt.start))}`,
    }));
    const last = parts.at(-1);
    return [
      h("span.name", label),
      bar("track", parts, `${label}: ${parts.map((part) => part.title).join("; ")}`),
      h(
        `span.note.${last.tone}`,
        dotted(parts.length > 1 && `${parts.length} attempts`, last.title),
      ),
    ];
  }
  return h("div.gantt", [...lanes].map(lane));
}

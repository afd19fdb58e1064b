// A run's journal, on the run's page.

import { changedAddress } from "../core/address.js";
import { h } from "../core/dom.js";
import { dotted, localTime, words } from "../core/format.js";
import { load } from "../core/resources.js";
import { card, dot, textBlock, tracebackBlock } from "../parts/elements.js";
import { pagedList } from "../parts/list.js";

const JOURNAL_PAGE_SIZE = 100;
// An entry's kind is its subject and its event, as in "step_failed". The first match counts.
const ENTRY_TONES = [
  [/_(failed|timed_out|lost|gave_up|needs_attention|refused|expired)$/, "bad"],
  [/^undo_|_(cancelled|compensating|compensated|retried|resolved)$/, "held"],
  [/_(succeeded|completed|granted|received)$/, "good"],
  [/_(requested|retrying|postponed)$/, "refused"],
];

/** The read token is not given an entry's `text`, which quotes results and errors. */
function journalEntry({ kind, step, by, text, error, traceback, detailsJson }) {
  const tone = ENTRY_TONES.find(([pattern]) => pattern.test(kind))?.[1] ?? "idle";
  const line = [dot(tone), h("span", text ?? dotted(words(kind), step, by && `by ${by}`, error))];
  const more = [
    textBlock("Error", error),
    tracebackBlock(traceback),
    textBlock("Details", detailsJson),
  ];
  if (!text || !more.some(Boolean)) return h("p.entry", line);
  return h("details", h("summary.entry", line), h("div.stack", more));
}

const entryTime = ({ time }) => h("time.soft", { datetime: time, title: time }, localTime(time));

export function journalCard({ workflow, id }, filter) {
  const [cursor, order] = [filter.get("cursor"), filter.get("order")];
  const resource = load(
    "run/journal",
    { workflow, id, limit: JOURNAL_PAGE_SIZE, cursor, order },
    { mustPoll: true },
  );
  const list = pagedList(resource, {
    rows: "journal",
    noun: ["entry", "entries"],
    keyOf: ({ number }) => number,
    columns: [
      ["Entry", journalEntry, "main"],
      ["Time", entryTime, "short.unlabelled"],
    ],
  });
  const [other, label] = order === "newest" ? [null, "Oldest first"] : ["newest", "Newest first"];
  return card(
    "journal",
    "Journal",
    h("a", { href: changedAddress({ order: other }) }, label),
    list,
  );
}

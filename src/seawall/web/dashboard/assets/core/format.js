// Turns numbers, times and names into text.

const WHOLE = new Intl.NumberFormat("en");
const ONE_DECIMAL = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const LOCAL_TIME = new Intl.DateTimeFormat("sv", { dateStyle: "short", timeStyle: "medium" });
const TIME_ZONE = new Intl.DateTimeFormat("en", { timeZoneName: "shortOffset" });
const UNITS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
  [1, "s"],
];

export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A count, with all its digits. */
export const exact = (amount) => WHOLE.format(amount);
/** A count that may be a lower bound, since the actuator stops counting at a limit. */
export const bounded = (amount, isLowerBound) => exact(amount) + (isLowerBound ? "+" : "");
/** A measurement, such as a rate. */
export const rounded = (value) =>
  ONE_DECIMAL.format(Math.abs(value) >= 10 ? Math.round(value) : value);
export const count = (amount, noun, plural = `${noun}s`) =>
  `${exact(amount)} ${amount === 1 ? noun : plural}`;

export const words = (name) => name.toLowerCase().replaceAll(/[_-]/g, " ");
export const capitalized = (text) => text.replace(/^./, (first) => first.toUpperCase());
export const sentence = (name) => capitalized(words(name));
/** Joins the facts that are present. */
export const dotted = (...facts) => facts.filter(Boolean).join(" · ");

export const seconds = (iso) => Date.parse(iso) / 1000;
/** The date and time in the browser's time zone, as in "2026-03-01 14:05:09". */
export const localTime = (time) => LOCAL_TIME.format(new Date(time));
/** The browser's time zone at that time, as in "UTC+9". */
export const timeZone = (time) =>
  TIME_ZONE.formatToParts(new Date(time))
    .at(-1)
    .value.replace(/GMT(\+0$)?/, "UTC");

export function formatDuration(length) {
  const [size, unit] = UNITS.find(([size]) => length >= (size > 1 ? 1.5 * size : 1)) ?? [
    0.001,
    "ms",
  ];
  return `${rounded(Math.max(length, 0) / size)} ${unit}`;
}

/** "5 min ago" or "in 5 min". `offset` is in seconds, and negative for the past. */
export function formatOffset(offset) {
  const length = formatDuration(Math.max(1, Math.round(Math.abs(offset))));
  return offset > 1 ? `in ${length}` : `${length} ago`;
}

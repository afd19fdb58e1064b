// Requests to the actuator, and the token that they carry.

import { browserStorage, tabStorage } from "./storage.js";

const BASE = location.pathname.replace(/dashboard\/*$/, "");
const TOKEN_KEY = `seawall token ${BASE}`;
const TIMEOUT_MS = 35_000;

export const storedToken = () => tabStorage.getItem(TOKEN_KEY) ?? browserStorage.getItem(TOKEN_KEY);

/** Keeps the token for this tab or, if `isLasting`, for this browser. */
export function storeToken(token, isLasting) {
  forgetToken();
  (isLasting ? browserStorage : tabStorage).setItem(TOKEN_KEY, token);
}

export function forgetToken() {
  for (const storage of [tabStorage, browserStorage]) storage.removeItem(TOKEN_KEY);
}

/** Moves a token from the URL to this tab, so that it stays out of screenshots and bookmarks. */
export function takeTokenFromAddress() {
  const given = location.hash.match(/^#token=(.*)/s)?.[1];
  if (given === undefined) return false;
  // Unlike decodeURIComponent, this accepts a stray "%".
  tabStorage.setItem(
    TOKEN_KEY,
    new URLSearchParams(`token=${given.replace(/[+&]/g, encodeURIComponent)}`).get("token"),
  );
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

/** JSON that a user typed. It is sent as it is, since parsing it would round large numbers. */
export class JsonText {
  constructor(text) {
    // Throws a SyntaxError unless the text is exactly one value.
    JSON.parse(text);
    this.text = text;
  }
}

function encodeBody(body) {
  const member = ([name, value]) =>
    `${JSON.stringify(name)}:${value instanceof JsonText ? value.text : JSON.stringify(value)}`;
  return `{${Object.entries(body)
    .filter(([, value]) => value !== undefined)
    .map(member)}}`;
}

/** An integer that a JavaScript number would round is kept as its digits. */
const keepDigits = (_, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) ? (context?.source ?? value) : value;

const failure = (status, message) => Object.assign(new Error(message), { status });

/** Sends a GET, or a POST if there is a `body`. An error has a `status`, which is 0 for no reply. */
export async function request(path, body) {
  // A header cannot hold other characters. The actuator rejects the "?", as it should.
  const token = storedToken()?.replace(/[^ -~]/g, "?");
  let response, text;
  try {
    response = await fetch(location.origin + BASE + path, {
      method: body ? "POST" : "GET",
      headers: {
        ...(token && { Authorization: `Bearer ${token}` }),
        ...(body && { "Content-Type": "application/json" }),
      },
      body: body && encodeBody(body),
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw failure(0, "The actuator does not answer");
  }
  let content;
  try {
    content = JSON.parse(text, keepDigits);
  } catch {
    // A proxy's error page, or its sign-in page.
    throw failure(
      response.status === 401 ? 401 : 0,
      `The reply is not the actuator's (status ${response.status})`,
    );
  }
  if (!response.ok) throw failure(response.status, content.message ?? `Status ${response.status}`);
  return content;
}

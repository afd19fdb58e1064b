// The address of a view, as in "#/jobs?state=dead".
//
// It is the URL's fragment, so it works under any path prefix. Names and ids are parameters, never
// parts of a path, where a browser or a proxy would change "/", ".." and "%".

/** Returns a query string. `filter` is an object or a URLSearchParams. Empty values are left out. */
export function queryString(filter = {}) {
  const entries = filter instanceof URLSearchParams ? [...filter] : Object.entries(filter);
  const query = String(new URLSearchParams(entries.filter(([, value]) => (value ?? "") !== "")));
  return query && `?${query}`;
}

export const addressOf = (view, filter) => `#/${view}${queryString(filter)}`;

export function currentAddress() {
  const [, view, query] = location.hash.match(/^(?:#\/([^?]*)\??(.*))?/s);
  return { view: view ?? "", filter: new URLSearchParams(query) };
}

/** Returns a copy of `filter` with some values replaced. A list is repeated, and null removes. */
export function withChanges(filter, changes) {
  const changed = new URLSearchParams(filter);
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of [values ?? []].flat()) changed.append(name, value);
  }
  return changed;
}

/** Returns the address of this view with another filter, from its first page. */
export function changedAddress(changes) {
  const { view, filter } = currentAddress();
  return addressOf(view, withChanges(filter, { cursor: null, ...changes }));
}

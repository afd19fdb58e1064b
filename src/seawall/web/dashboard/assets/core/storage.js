// What the page remembers for one tab, and for the whole browser.

/** A browser that blocks site data throws here. The page then remembers until it is reloaded. */
function storageOrMemory(name) {
  try {
    if (window[name]) return window[name];
  } catch {}
  const items = new Map();
  return {
    getItem: (key) => items.get(key) ?? null,
    setItem: (key, value) => items.set(key, value),
    removeItem: (key) => items.delete(key),
  };
}

export const tabStorage = storageOrMemory("sessionStorage");
export const browserStorage = storageOrMemory("localStorage");

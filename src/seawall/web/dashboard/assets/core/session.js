// Changes of the token. Each drops the data that the token before it was shown.

import { forgetToken, storeToken } from "./api.js";
import { redraw } from "./dom.js";
import { forgetAll } from "./resources.js";

export function signIn(token, isLasting) {
  storeToken(token, isLasting);
  forgetAll();
  redraw();
}

export function signOut() {
  forgetToken();
  forgetAll();
  redraw();
}

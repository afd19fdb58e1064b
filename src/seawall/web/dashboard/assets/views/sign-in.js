// Asks for the token. The address stays as it is, so a link leads to its view after this.

import { storedToken } from "../core/api.js";
import { h } from "../core/dom.js";
import { signIn } from "../core/session.js";
import { logo } from "./header.js";

export function signInView() {
  function onsubmit(event) {
    event.preventDefault();
    const { token, lasting } = event.target.elements;
    signIn(token.value.trim(), lasting.checked);
  }
  const input = h("input", {
    name: "token",
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "current-password",
  });
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1.brand", logo(), "seawall"),
    h("label", "The actuator's token", input),
    h(
      "label.check",
      h("input", { name: "lasting", type: "checkbox" }),
      "Stay signed in on this device",
    ),
    h("p.problem", { role: "alert" }, storedToken() && "That token was not accepted."),
    h("button.primary", "Sign in"),
  );
}

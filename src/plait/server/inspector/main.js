import { Api } from "./api.js";
import { App } from "./model/app.js";
import { chatPanel } from "./panels/chat.js";
import { detailsPanel } from "./panels/details.js";
import { askForToken, frame } from "./panels/frame.js";
import { graphPanel } from "./panels/graph.js";
import { sessionsPanel } from "./panels/sessions.js";
import { ignoreStrayClicks } from "./parts/controls.js";

// A panel builds its elements once, and returns the function that brings them up to date.
const app = new App(new Api(askForToken), render);
const panels = [
  frame(app),
  sessionsPanel(document.getElementById("sessions"), app),
  chatPanel(document.getElementById("chat"), app),
  graphPanel(document.getElementById("graph"), app),
  detailsPanel(document.getElementById("details"), app),
];

/** The keyboard stays on a row that moved, and in the panel of one that is gone or hidden, such as an answered question. */
function render() {
  const focused = document.querySelector(":focus-visible");
  const panel = focused?.closest("section, nav");
  for (const draw of panels) draw();
  const isUsable = focused?.checkVisibility() && !focused.disabled;
  if (!focused || (document.activeElement !== document.body && (isUsable || document.activeElement !== focused))) return;
  (isUsable ? focused : panel?.querySelector('#message, [role="tab"][aria-selected="true"], [type="search"]'))?.focus();
}

ignoreStrayClicks();
render();
document.getElementById("message").focus();
app.start();

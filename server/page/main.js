// Asks the router for its summary once a second, and the reader for a key when the router wants one.

import { apiKey, get } from "./api.js";
import { clearChat } from "./chat.js";
import { showPlots } from "./plots.js";
import { fill, find } from "./show.js";
import { showWorkers } from "./workers.js";

const POLL_MILLISECONDS = 1000;
let epoch = null;

function showState(kind, text) {
  document.body.className = kind;
  fill(document, { "#state": text });
}

function showLocked(locked) {
  find("#login").hidden = !locked;
  find("main").hidden = locked;
  find("#forget").hidden = locked || !apiKey.get();
}

async function refresh() {
  const summary = await get("status");
  if (summary.epoch !== epoch) fill(document, { "#model": (await get("v1/models")).data[0].id });
  epoch = summary.epoch;
  showLocked(false);
  showState(...(summary.ready ? ["ready", "Ready"] : ["unready", "No worker is ready"]));
  showPlots(summary);
  showWorkers(summary);
}

/** Resolves once the reader has entered a key. Nothing of the last key's remains for the next. */
function askForKey() {
  fill(document, { "#refused": apiKey.get() ? "The server refused that key." : "", "#model": "" });
  apiKey.forget();
  clearChat();
  epoch = null;
  showLocked(true);
  showState("locked", "Needs a key");
  find("#key").focus();
  return new Promise((entered) => find("#login").addEventListener("submit", entered, { once: true }));
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey.set(find("#key").value.trim());
  event.target.reset();
});

find("#forget").addEventListener("click", () => {
  apiKey.forget();
  location.reload();
});

while (true) {
  try {
    await refresh();
  } catch (error) {
    if (error.status === 401) {
      await askForKey();
      continue;
    }
    showState("down", error.status ? error.message : "The router is not answering");
  }
  await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
}

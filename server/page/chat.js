// The chat box, and the timeline under each reply.

import { Refusal, get, streamChat } from "./api.js";
import { copy, count, divide, duration, fill, find, rounded } from "./show.js";

const ENDINGS = { length: "cut at the token limit", aborted: "stopped", unavailable: "failed", rejected: "refused" };
const TIMELINE_TRIES = 10;

const [form, box, log] = ["#compose", "#message", "#log"].map((selector) => find(selector));
let messages = [];
let running = null; // the AbortController of the reply that is arriving

export function clearChat() {
  running?.abort();
  messages = [];
  log.replaceChildren();
}

function setRunning(controller) {
  running = controller;
  log.ariaBusy = String(running !== null); // a screen reader then waits for the whole reply
  fill(form, { "#send": running ? "Stop" : "Send" });
}

/** Makes a change, and keeps the log's end in view unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function ask(content) {
  const [conversation, question, turn] = [messages, { role: "user", content }, copy("#turn")];
  const [thought, answer] = [".thought", ".answer"].map((selector) => find(selector, turn));
  const requestId = `page-${crypto.getRandomValues(new BigUint64Array(2)).join("-")}`;
  const fields = { messages: [...conversation, question], temperature: find("#temperature").valueAsNumber };
  fill(log.appendChild(turn), { ".question": content });
  log.scrollTop = log.scrollHeight;
  setRunning(new AbortController());
  try {
    for await (const delta of streamChat(fields, requestId, running.signal)) {
      following(() => {
        if (delta.reasoning) thought.append(delta.reasoning);
        if (delta.content) answer.append(delta.content);
      });
    }
  } catch (error) {
    const reason = error instanceof Refusal ? error.message : "The connection to the server broke.";
    if (!running.signal.aborted) following(() => fill(turn, { ".error": reason }));
  }
  setRunning(null);
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
  const timeline = (answer.textContent || thought.textContent) && (await fetchTimeline(requestId));
  if (timeline) following(() => turn.append(drawTimeline(timeline)));
}

/** After Stop, the router may take a moment to notice that the request has ended. */
async function fetchTimeline(requestId) {
  for (let tries = 0; tries < TIMELINE_TRIES; tries++) {
    const timeline = await get(`timelines/${requestId}`).catch(() => null);
    if (timeline) return timeline;
    await new Promise((resume) => setTimeout(resume, 200));
  }
}

function drawTimeline({ seconds, outcome, prompt_tokens, cached_tokens, generated_tokens, failovers }) {
  const view = copy("#timeline");
  divide(find(".bar", view), seconds);
  for (const phase of find("dl", view).children) {
    fill(phase, { dd: phase.className in seconds ? duration(seconds[phase.className]) : "none" });
  }
  const speed = generated_tokens > 1 ? ` at ${rounded((generated_tokens - 1) / seconds.decode)} tok/s` : "";
  const facts = [
    `${count(cached_tokens)} of ${count(prompt_tokens)} prompt tokens cached`,
    `${count(generated_tokens)} generated${speed}`,
    failovers && `failovers: ${failovers}`,
    ENDINGS[outcome],
  ];
  fill(view, { ".tokens": facts.filter(Boolean).join(" · ") });
  return view;
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) {
    running.abort();
  } else if (box.value.trim()) {
    ask(box.value);
    box.value = "";
  }
});

box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) form.requestSubmit();
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
});

find("#clear").addEventListener("click", () => {
  clearChat();
  box.focus();
});

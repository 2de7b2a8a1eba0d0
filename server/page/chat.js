// The conversation and its controls. Neither the messages nor the key are stored anywhere.

import { ServerError, listModels, streamChat } from "./api.js";
import { Attachments, thumbnail } from "./images.js";
import { showMarkdown } from "./markdown.js";

const RETRY_MS = 1000;

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const attachments = new Attachments(ui.attached);
let messages = [];
let answering = null; // The AbortController of the answer that is streaming.
let listings = 0; // Counts the requests for the list of models, since only the latest one matters.

// One question and its answer, as they are shown.
class Turn {
  content = "";
  reasoning = "";
  #node = ui.turn.content.firstElementChild.cloneNode(true);
  #tokens = 0;
  #first = null; // The time and the count of the first tokens, whose wait is the prompt's.
  #rate = 0;
  #ending = "";
  #frame = 0;

  constructor(question, images) {
    this.#part(".images").append(...images.map(thumbnail));
    this.#part(".question").textContent = question;
    this.#part(".speed").textContent = "Waiting for the first token";
    ui.conversation.append(this.#node);
    ui.conversation.scrollTop = ui.conversation.scrollHeight;
  }

  add(chunk) {
    const choice = chunk.choices[0];
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning ?? "";
    if (choice?.finish_reason === "length") this.#ending = "cut at the limit on tokens";
    if (chunk.usage?.completion_tokens > this.#tokens) {
      this.#tokens = chunk.usage.completion_tokens;
      this.#first ??= { time: performance.now(), tokens: this.#tokens };
      const seconds = (performance.now() - this.#first.time) / 1000;
      if (seconds > 0) this.#rate = (this.#tokens - this.#first.tokens) / seconds;
    }
    // A GPU writes many tokens in the time of one frame.
    this.#frame ||= requestAnimationFrame(() => this.#show());
  }

  end(ending = this.#ending) {
    this.#ending = ending;
    this.#show();
  }

  remove() {
    this.#node.remove();
  }

  #part(selector) {
    return this.#node.querySelector(selector);
  }

  #show() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const view = ui.conversation;
    const follows = view.scrollHeight - view.scrollTop - view.clientHeight < 40;

    this.#part(".reasoning").hidden = !this.reasoning;
    const thoughts = this.#part(".reasoning div");
    if (thoughts.textContent !== this.reasoning) thoughts.textContent = this.reasoning;
    // The reasoning folds away when the answer begins.
    const answer = this.#part(".answer");
    if (this.content.trim() && !answer.hasChildNodes()) this.#part(".reasoning").open = false;
    showMarkdown(answer, this.content);

    const count = `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`;
    const rate = this.#rate > 0 && `${this.#rate.toFixed(1)} tokens/s`;
    this.#part(".speed").textContent = [count, rate, this.#ending].filter(Boolean).join(" · ");
    if (follows) view.scrollTop = view.scrollHeight;
  }
}

function report(error) {
  const cause = error instanceof ServerError ? "Error" : "Cannot reach the server";
  ui.notice.textContent = `${cause}: ${error.message}`;
}

function setAnswering(controller) {
  answering = controller;
  ui.send.hidden = Boolean(controller);
  ui.stop.hidden = !controller;
}

function contentOf(question, images) {
  if (!images.length) return question;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return question ? [...parts, { type: "text", text: question }] : parts;
}

async function attach(files) {
  try {
    await attachments.read(files);
  } catch (error) {
    ui.notice.textContent = `Error: ${error.message}`;
  }
}

async function ask(question, images) {
  const history = messages; // "New chat" may replace the list meanwhile.
  const asked = { role: "user", content: contentOf(question, images) };
  const turn = new Turn(question, images);
  ui.notice.textContent = "";
  setAnswering(new AbortController());
  const { signal } = answering;
  let ending;
  try {
    const request = { model: ui.model.value || undefined, messages: [...history, asked] };
    for await (const chunk of streamChat(request, ui.key.value.trim(), signal)) turn.add(chunk);
  } catch (error) {
    ending = signal.aborted ? "stopped" : "failed";
    if (!signal.aborted) report(error);
  }
  setAnswering(null);
  turn.end(ending);
  if (!ending || turn.content) {
    const reasoning = turn.reasoning || undefined;
    history.push(asked, { role: "assistant", content: turn.content, reasoning });
  } else if (history === messages) {
    // A question that got no answer is taken back, and can be edited and sent again.
    turn.remove();
    ui.message.value = [question, ui.message.value].filter(Boolean).join("\n");
    images.forEach((image) => attachments.add(image));
  }
}

async function showModels() {
  const listing = ++listings;
  try {
    const names = await listModels(ui.key.value.trim());
    if (listing !== listings) return;
    const chosen = ui.model.value;
    ui.model.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
    ui.notice.textContent = "";
  } catch (error) {
    if (listing !== listings) return;
    report(error);
    // Waiting does not cure a wrong key, but it does a model that is still loading.
    if (!(error.status < 500)) setTimeout(() => listing === listings && showModels(), RETRY_MS);
  }
}

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  const question = ui.message.value;
  if (answering || (!question.trim() && attachments.isEmpty)) return;
  ui.message.value = "";
  ui.message.focus();
  ask(question, attachments.take());
};
ui.attach.onclick = () => ui.files.click();
ui.files.onchange = () => {
  attach([...ui.files.files]);
  ui.files.value = ""; // The same file may be chosen again.
  ui.message.focus();
};
ui.message.onpaste = (event) => {
  // Office programs put a picture of copied text beside the text itself.
  if (event.clipboardData.getData("text/rtf")) return;
  const files = [...event.clipboardData.files];
  if (files.length) event.preventDefault();
  attach(files);
};
ui.message.onkeydown = (event) => {
  // With an input method, Enter confirms a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
};
ui.stop.onclick = () => {
  answering?.abort();
  ui.message.focus();
};
ui.clear.onclick = () => {
  messages = [];
  ui.conversation.replaceChildren();
  ui.notice.textContent = "";
  ui.stop.onclick();
};
ui.key.onchange = showModels;
showModels();

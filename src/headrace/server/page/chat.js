import { render } from "./markdown.js";
import { $, call, element } from "./shared.js";

let messages = [];
let stopper = null; // of the request under way

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function follow(change) {
  const view = $("scroller");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

function setBusy(controller) {
  stopper = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function ask(text) {
  const history = messages;
  const question = { role: "user", content: text };
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const thoughts = element("div");
  const reasoning = element("details", { hidden: true }, [element("summary", {}, ["Reasoning"]), thoughts]);
  const answer = element("div", { className: "answer" });
  const note = element("footer", {}, ["Reading…"]);
  const turn = element("article", { className: "assistant" }, [reasoning, answer, note]);
  $("log").append(element("article", { className: "user" }, [text]), turn);
  $("scroller").scrollTop = $("scroller").scrollHeight;

  let frame = 0;
  let status = "Reading…";
  const draw = () =>
    follow(() => {
      frame = 0;
      reasoning.hidden = !reply.reasoning_content;
      thoughts.append(reply.reasoning_content.slice(thoughts.textContent.length));
      render(answer, reply.content);
      note.textContent = status;
    });

  setBusy(new AbortController());
  try {
    const body = JSON.stringify({
      messages: [...history, question],
      reasoning_effort: $("effort").value || null,
      stream: true,
      stream_options: { include_usage: true },
    });
    let ending = "";
    for await (const chunk of chunks(await call("v1/chat/completions", { method: "POST", body, signal: stopper.signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const choice = chunk.choices[0];
      reply.content += choice?.delta.content ?? "";
      reply.reasoning_content += choice?.delta.reasoning_content ?? "";
      if (reply.content || reply.reasoning_content) status = reply.content ? "Writing…" : "Thinking…";
      if (choice?.finish_reason === "length") ending = " · cut off at the end of the context";
      if (chunk.usage) {
        const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = chunk.usage;
        status = `Reply ${written}, prompt ${read}, cached ${details.cached_tokens} tokens${ending}`;
      }
      frame ||= requestAnimationFrame(draw);
    }
  } catch (error) {
    status = error.name === "AbortError" ? "Stopped" : error.message;
    note.classList.toggle("error", error.name !== "AbortError");
  }
  draw();
  if (reply.content || reply.reasoning_content) history.push(question, reply);
  else if (history === messages) $("input").value ||= text; // nothing came of it, so it can be sent again
  setBusy(null);
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("input").value.trim();
  if (!text || stopper) return;
  $("input").value = "";
  ask(text);
};
$("input").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => stopper?.abort();
$("new").onclick = () => {
  stopper?.abort();
  messages = [];
  $("log").replaceChildren();
  $("input").focus();
};

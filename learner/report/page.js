"use strict";
// Text from a run enters the page only as text nodes, or escaped for the chart library.

const { runs, rollouts } = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563c9", "#d97b06", "#15845a", "#c9403a", "#8456c9", "#0e93a8", "#c2458f", "#7a7f1c", "#80573c", "#5d6878"];
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"]]; // the library's, CSS's
const several = runs.length > 1;
const hiddenRuns = new Set(runs.map((_, index) => index).slice(20)); // more can't be told apart

const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
const unique = (values) => [...new Set(values)];
const count = (value) => value.toLocaleString("en");
const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const number = (value) => (typeof value === "number" ? String(+value.toPrecision(3)) : "none");
const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function make(name, children = [], properties = {}) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  for (const child of [children].flat(2)) if (child) element.append(child);
  return element;
}

const note = (text) => make("p.note", text);
const swatch = (fill, stroke = "solid") =>
  make("span.swatch", [], { style: `border-top-color: ${fill}; border-top-style: ${stroke}` });
const table = (head, rows) =>
  make("table", [
    make("tr", head.map((cell) => make("th", cell))),
    rows.map((row) => make("tr", row.map((cell) => make("td", cell)))),
  ]);

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}
const totalSeconds = (run) => Object.values(run.seconds).reduce((sum, value) => sum + value, 0);

function showRuns() {
  byId("title").textContent = several ? plural(runs.length, "run") : runs[0].name;
  document.title = `${byId("title").textContent} · Cohort report`;
  const name = (run, index) => {
    if (!several) return asText(run.settings.model_id);
    const onchange = (event) => {
      hiddenRuns[event.target.checked ? "delete" : "add"](index);
      showCurves();
    };
    const style = `accent-color: ${colour(index)}`;
    const box = make("input", [], { type: "checkbox", checked: !hiddenRuns.has(index), style, onchange });
    return make("label", [box, run.name]);
  };
  const rows = runs.map((run, index) => [
    name(run, index),
    run.iterations ? count(run.iterations) : "none yet",
    run.reward && `${run.reward.map(number).join(" → ")}${run.chosen ? ", on chosen rows" : ""}`,
    duration(totalSeconds(run)),
  ]);
  byId("runs").append(table([several ? "Run" : "Model", "Iterations", "Reward, start → end", "Time"], rows));
}

function showComparisons() {
  const interval = ({ mean, margin }, sign = "") => `${sign}${number(mean)}${margin === null ? "" : ` ± ${number(margin)}`}`;
  const verdict = ({ mean, margin }) => (margin === null || Math.abs(mean) <= margin ? "within noise" : mean > 0 ? "better" : "worse");
  const answer = ({ reward, reply }) => [make("div.role", `Reward ${number(reward)}`), make("div.text", reply)];
  const named = (one, name) => ({ ...one, name: [name, one.set, one.phase].filter(Boolean).join(" · ") });
  const all = [
    ...runs.flatMap((run) => run.comparisons.map((one) => named(one, several && run.name))),
    ...runs.flatMap((run) => (run.againstFirst ?? []).map((one) => named(one, `${runs[0].name} → ${run.name}`))),
  ];
  const rows = all.map(({ name, prompts, iterations, before, after, change, alike = true }) => [
    `${name && `${name}, `}${plural(prompts, "prompt")}`,
    iterations.map(count).join(" → "),
    interval(before),
    interval(after),
    make("b", `${interval(change, change.mean > 0 ? "+" : "")}, ${alike ? verdict(change) : "but scored differently"}`),
  ]);
  const lists = all.flatMap((one) =>
    ["won", "lost"].map((kind) => {
      const { count: total, examples } = one[kind];
      const cells = examples.map(([first, last]) => [[make("div.role", first.row), make("div.text", first.prompt)], answer(first), answer(last)]);
      const title = `${one.name && `${one.name}: `}${plural(total, "prompt")} ${kind}`;
      const cut = examples.length < total && note(`The ${count(examples.length)} that changed most.`);
      return total && make(`details.${kind}`, [make("summary", title), cut, make("div.card.scroll", table(["Prompt", "Before", "After"], cells))]);
    }),
  );
  const kept = runs.filter((run) => run.best.criterion).map(({ name, best }) =>
    note(`${several ? `${name}: ` : ""}best/ holds iteration ${count(best.iteration)}, with ${best.criterion.metric} ${number(best.score)}.`),
  );
  byId("comparisons").hidden = !all.length;
  byId("comparisons").append(
    note("Held-out reward, with 95% confidence intervals. The change is measured prompt by prompt."),
    make("div.card.scroll", table(["Held-out set", "Iterations", "Before", "After", "Change"], rows)),
    make("div", [kept, lists]),
  );
}

function showDiagnoses() {
  const cards = runs.flatMap((run) =>
    run.diagnoses.map(({ text, first, last, current }) => {
      const when = current
        ? `First seen at iteration ${count(first)}, and still there`
        : `Seen from iteration ${count(first)} to ${count(last)}, and gone since`;
      const source = note(several ? `${run.name} · ${when}` : when);
      return make(`div.card.diagnosis${current ? "" : ".past"}`, [make("p", text), source]);
    }),
  );
  byId("diagnoses").append(...(cards.length ? cards.slice(0, 6) : [note("The metrics show no known symptom.")]));
  if (cards.length > 6) {
    byId("diagnoses").append(make("details", [make("summary", `${cards.length - 6} more`), cards.slice(6)]));
  }
}

function showRows() {
  const cells = ({ part, row, prompt, columns, tries }) => [
    [make("div.role", [part, row].filter(Boolean).join(" · ")), make("div.text", prompt)],
    Object.entries(columns).map(([name, value]) => [make("div.role", name), make("div.text", value)]),
    count(tries),
  ];
  const listed = runs.filter((run) => run.rows.tried);
  const lists = listed.flatMap(({ name, rows }) =>
    ["never", "always"].map((kind) => {
      const { count: total, rows: shown } = rows[kind];
      const title = `${several ? `${name}: ` : ""}${count(total)} of ${plural(rows.tried, "row")} tried by iteration ${count(rows.iteration)}: ${kind} solved`;
      const cut = shown.length < total && note(`The ${count(shown.length)} that were tried most.`);
      const list = total && make("div.card.scroll", table(["Prompt", "Other columns", "Tries"], shown.map(cells)));
      return make(`details.${kind}`, [make("summary", title), cut, list]);
    }),
  );
  byId("rows").hidden = !listed.length;
  byId("rows").append(
    note("A completion solves its row if it reaches pass_threshold. Where many tries never do, check the row's answer."),
    make("div", lists),
  );
}

function traces(curve, labels) {
  const { x, y, low, high, label, run } = curve;
  const variant = labels.indexOf(label);
  const color = colour(several ? run : variant);
  // Cut here, since the library would cut inside an escape.
  const name = escaped([several && runs[run].name, label].filter(Boolean).join(" · ").slice(0, 60));
  const line = { color, width: 1.6, dash: DASHES[several ? variant % DASHES.length : 0][0] };
  const mode = x.length < 30 ? "lines+markers" : "lines";
  const mean = { x, y, name, mode, line, marker: { size: 5 }, hoverinfo: name ? "x+y+name" : "x+y" };
  if (!low) return [mean];
  if (x.length === 1) {
    return [{ ...mean, error_y: { array: [high[0] - y[0]], arrayminus: [y[0] - low[0]], symmetric: false, color } }];
  }
  const edge = { ...mean, mode: "lines", line: { color, width: 0 } };
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: `${color}26` }, mean];
}

const hasTwoPhases = (run) => run.warmUp > 0 && run.warmUp < run.iterations;
const dividers = (run) => [...run.changes.map((change) => change.iteration), ...(hasTwoPhases(run) ? [run.warmUp] : [])];

function draw(plot, curves, labels) {
  const axis = { gridcolor: "#edf0f4", zeroline: false, automargin: true };
  const last = Math.max(...curves.map((curve) => curve.x.at(-1)));
  const highest = Math.max(...curves.flatMap((curve) => (curve.band === "range" ? curve.high : [])));
  const touch = matchMedia("(pointer: coarse)").matches; // where dragging should scroll the page
  const marks = unique(curves.flatMap((curve) => dividers(runs[curve.run]).map((iteration) => iteration + 0.5)));
  const layout = {
    shapes: marks.map((x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { color: "#5d6878", width: 1, dash: "dot" } })),
    margin: { l: 40, r: 8, t: 8, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5d6878" },
    showlegend: false,
    dragmode: touch ? false : "zoom",
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, dtick: last < 8 ? 1 : undefined },
    // One wild ratio would flatten the rest of a linear axis.
    yaxis: { ...axis, type: highest > 10 ? "log" : "linear", exponentformat: "e" },
  };
  const data = curves.flatMap((curve) => traces(curve, labels));
  Plotly.newPlot(plot, data, layout, { displayModeBar: false, responsive: true });
}

// Charts are drawn as they come into view, so that the page opens at once.
const undrawn = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) drawNow(target);
}, { rootMargin: "200px" });
function drawNow(plot) {
  undrawn.get(plot)?.();
  undrawn.delete(plot);
}
addEventListener("beforeprint", () => [...undrawn.keys()].forEach(drawNow));

function showCurves() {
  const section = byId("curves");
  watcher.disconnect();
  undrawn.clear();
  section.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  const all = runs
    .flatMap((run, index) => (hiddenRuns.has(index) ? [] : run.curves.map((curve) => ({ ...curve, run: index }))))
    .sort((a, b) => a.order - b.order);
  const cards = unique(all.map((curve) => curve.chart)).map((title) => {
    const curves = all.filter((curve) => curve.chart === title);
    const labels = unique(curves.map((curve) => curve.label));
    const plot = make("div.plot");
    undrawn.set(plot, () => draw(plot, curves, labels));
    watcher.observe(plot);
    const key = (index) => (several ? swatch("#5d6878", DASHES[index % DASHES.length][1]) : swatch(colour(index)));
    const legend = labels.map((label, index) => label && make("span", [key(index), label]));
    return make("div.card", [make("h3", title), plot, make("div.legend", legend)]);
  });
  const span = Math.max(...all.map((curve) => curve.span));
  const notes = [
    all.length ? "By iteration. Drag to zoom, double-click to go back." : "Nothing to draw yet.",
    runs.some((run) => run.chosen) && "Under prompt_selection: adaptive, training curves are over the chosen rows, so only evaluation shows progress.",
    span > 1 && `Each point is the mean of up to ${span} iterations; ratio bands keep their extremes.`,
    ...runs.filter(hasTwoPhases).map(({ name, warmUp }) =>
      `${several ? `${name}: ` : ""}The warm-up on demonstrations ends after iteration ${count(warmUp)}, at the dotted line.`,
    ),
    ...runs.flatMap(({ name, changes }) =>
      changes.map(({ iteration, keys }) =>
        `${several ? `${name}: ` : ""}${keys.join(", ")} changed after iteration ${count(iteration)}, at the dotted line. Scores can't be compared across it.`,
      ),
    ),
    hiddenRuns.size && `${plural(hiddenRuns.size, "run")} not drawn: tick runs in the table above.`,
  ];
  const shown = runs.map((run, index) => several && !hiddenRuns.has(index) && make("span", [swatch(colour(index)), run.name]));
  section.replaceChildren(section.firstElementChild, note(notes.filter(Boolean).join(" ")), make("div.legend", shown), make("div.grid", cards));
}

function showTime() {
  const named = runs.flatMap((run) => Object.keys(run.seconds)).filter((phase) => phase !== "other");
  const phases = unique([...named, "other"]);
  const fill = (phase) => (phase === "other" ? "#aab2bf" : colour(phases.indexOf(phase)));
  const rows = runs.filter(totalSeconds).map((run) => {
    const own = phases.filter((phase) => run.seconds[phase]);
    const share = (phase) => (100 * run.seconds[phase]) / totalSeconds(run);
    const words = (phase) => `${phase.replaceAll("_", " ")} ${share(phase).toFixed(0)}%, ${duration(run.seconds[phase])}`;
    return make("div.timing", [
      several && make("h3", run.name),
      make("div.bar", own.map((phase) => make("span", [], { style: `width: ${share(phase)}%; background: ${fill(phase)}` }))),
      make("div.legend", own.map((phase) => make("span", [swatch(fill(phase)), words(phase)]))),
    ]);
  });
  if (!rows.length) return byId("time").append(note("Nothing timed yet."));
  byId("time").append(note("As the learners see it: sampling is the time that they waited for groups."), make("div.card.scroll", rows));
}

function showSettings() {
  const keys = unique(runs.flatMap((run) => Object.keys(run.settings)));
  const differs = (key) => unique(runs.map((run) => asText(run.settings[key]))).length > 1;
  const differing = keys.filter((key) => differs(key) && !["output_dir", "checkpoint_dir"].includes(key));
  if (differing.length) {
    const rows = runs.map((run) => [run.name, ...differing.map((key) => asText(run.settings[key]))]);
    byId("settings").append(make("div.card.scroll.differing", table(["Run", ...differing], rows)));
  } else if (several) {
    byId("settings").append(note("The runs have the same settings."));
  }
  const shared = keys.filter((key) => !differs(key)).map((key) => [key, asText(runs[0].settings[key])]);
  const summary = make("summary", several ? "Settings that all runs share" : "All settings");
  byId("settings").append(make("details", [summary, make("div.card.scroll", table(["Key", "Value"], shared))]));
}

const messagesOf = (prompt) => (Array.isArray(prompt) ? prompt : [{ role: "prompt", content: prompt }]);
const partsOf = (message) => [message?.content ?? []].flat();
const partText = (part) => asText(part?.text ?? part);
const callsOf = (message) =>
  (message?.tool_calls ?? []).map((call) => `${call.function?.name}(${asText(call.function?.arguments)})`);
const stage = (group) => `${group.evaluation ? "Evaluation" : "Iteration"} ${group.iteration}`;

const ownMessages = (completion) => [...messagesOf(completion.prompt ?? []), ...completion.messages];

function searchable(group) {
  const messages = [...messagesOf(group.prompt), ...group.completions.flatMap(ownMessages)];
  const texts = (message) => [...partsOf(message).filter((part) => part?.type !== "image").map(partText), ...callsOf(message)];
  return (group.text ??= [group.row, ...messages.flatMap(texts)].join("\n"));
}

function marked(text, pattern) {
  return pattern ? text.split(pattern).map((piece, index) => (index % 2 ? make("mark", piece) : piece)) : text;
}

function messageView(message, pattern) {
  const part = (item) => {
    if (item?.type !== "image") return make("div.text", marked(partText(item), pattern));
    if (!Object.hasOwn(rollouts.images, item.file)) return note("[image not available]");
    return make("img", [], { src: rollouts.images[item.file], alt: "Image in the message" });
  };
  return make("div.message", [
    make("div.role", [message?.role, message?.name].filter(Boolean).join(" · ")),
    partsOf(message).map(part),
    callsOf(message).map((call) => make("div.text.call", marked(call, pattern))),
  ]);
}

// An agent's calls count messages from the start of its prompt, which `skipped` of them belong to.
function withCalls(views, calls, skipped) {
  const origin = (follows) => {
    if (follows === null) return "starts a new conversation";
    const last = calls.findIndex((call) => call.reply >= follows);
    return calls[last]?.reply === follows ? `branches from the reply to call ${last + 1}` : `branches within call ${last + 1}`;
  };
  return calls.flatMap((call, index) => {
    const forks = index > 0 && call.follows !== call.start - 1;
    const tokens = `${plural(call.prompt_tokens, "token")} in, ${count(call.completion_tokens)} out`;
    const own = views.slice(Math.max(0, call.start - skipped), call.reply + 1 - skipped);
    own.forEach((view) => view.classList.toggle("reply", view !== own.at(-1)));
    return [make(`div.turn${forks ? ".fork" : ""}`, [`Call ${index + 1}`, forks && origin(call.follows), tokens].filter(Boolean).join(" · ")), ...own];
  });
}

function completionView(completion, pattern) {
  const { calls, reward, rewards, advantage, length, cut, ending, failed, versions, extras } = completion;
  const messages = ownMessages(completion);
  const turns = calls?.length ?? messages.filter((message) => message?.role === "assistant").length;
  const logged = Object.entries(extras ?? {}).map(([name, value]) => [name, asText(value)]);
  const isLong = ([, text]) => text.length > 60;
  const facts = [
    ...Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${number(value)}`),
    plural(length ?? 0, "token"),
    turns > 1 && plural(turns, "turn"),
    versions?.length && `weights ${versions.join(", ")}`,
    ...logged.filter((extra) => !isLong(extra)).map(([name, text]) => `${name}: ${text}`),
  ];
  const warnings = [cut && "cut off", ending !== "terminated" && ending?.replaceAll("_", " "), failed && ending !== "failed" && "failed"];
  const views = messages.map((message) => messageView(message, pattern));
  views.forEach((view, index) => view.classList.toggle("reply", messages[index]?.role !== "assistant"));
  return make(`div.card.completion${advantage > 0 ? ".better" : advantage < 0 ? ".worse" : ""}`, [
    make("h3", [
      make("span", `Reward ${number(reward)}`),
      advantage != null && make("span.advantage", `advantage ${advantage > 0 ? "+" : ""}${number(advantage)}`),
    ]),
    make("div.facts", [facts.map((fact) => fact && make("span", fact)), warnings.map((text) => text && make("span.warning", text))]),
    make("div.scroll", calls?.length ? withCalls(views, calls, calls.at(-1).reply + 1 - views.length) : views),
    logged.filter(isLong).map(([name, text]) => make("details", [make("summary", name), make("div.text.scroll", text)])),
  ]);
}

function groupView(group, pattern) {
  const source = [several && runs[group.run].name, stage(group), group.set || group.part, `task ${group.task}`, group.row];
  const prompt = messagesOf(group.prompt).map((message) => messageView(message, pattern));
  const best = [...group.completions].sort((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
  return [
    make("div.card.scroll.prompt", [make("h3", source.filter(Boolean).join(" · ")), prompt]),
    make("div.grid", best.map((completion) => completionView(completion, pattern))),
  ];
}

function showRollouts() {
  const { groups, complete, usedFiles, storedFiles } = rollouts;
  byId("sampled").textContent = complete
    ? `All ${plural(groups.length, "stored group")}, latest first, each with its best completion first.`
    : `A sample: ${plural(groups.length, "group")} from the start of ${count(usedFiles)} of the ` +
      `${plural(storedFiles, "rollout file")}, spread over ${several ? "each" : "the"} run. ` +
      "Search covers the sample; the rest is in rollouts/.";
  if (!storedFiles) byId("sampled").textContent = "No rollouts yet.";
  document.querySelector(".controls").hidden = !groups.length;
  if (!groups.length) return;

  const option = (text, value) => make("option", text, { value });
  byId("run").append(option("All runs", ""), ...runs.map((run, index) => option(run.name, index)));
  byId("run").hidden = !several;
  byId("iteration").append(option("All iterations", ""), ...unique(groups.map(stage)).map((text) => option(text, text)));

  const parts = unique(groups.map((group) => group.part).filter(Boolean)).sort();
  byId("part").append(option("All parts", ""), ...parts.map((name) => option(name, name)));
  byId("part").hidden = !parts.length;

  let matches, pattern, position;
  const go = (to) => {
    position = to;
    byId("position").textContent = matches.length ? `${count(to + 1)} of ${count(matches.length)}` : "0 of 0";
    byId("previous").disabled = to === 0;
    byId("next").disabled = to >= matches.length - 1;
    byId("group").replaceChildren(...(matches.length ? groupView(matches[to], pattern) : [note("No group matches.")]));
  };
  const filter = () => {
    const [query, run, when, part] = ["search", "run", "iteration", "part"].map((id) => byId(id).value);
    pattern = query && new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    matches = groups.filter(
      (group) =>
        (!run || group.run === +run) &&
        (!when || stage(group) === when) &&
        (!part || group.part === part) &&
        (!query || pattern.test(searchable(group))),
    );
    go(0);
  };
  for (const id of ["search", "run", "iteration", "part"]) byId(id).oninput = filter;
  byId("previous").onclick = () => go(position - 1);
  byId("next").onclick = () => go(position + 1);
  filter();
}

showRuns();
showComparisons();
showDiagnoses();
showRows();
showCurves();
showTime();
showSettings();
showRollouts();

// Each plot is the growth of one of the router's totals over that of another, between two summaries.

import { copy, duration, fill, find, percent, rounded } from "./show.js";

const WINDOW_SECONDS = 60;
const NARROWEST_SECONDS = 20; // a plot's span grows from this to the whole window
const GAP_SECONDS = 0.25; // between bars

const PLOTS = [
  {
    title: "Throughput",
    terms: (summary) => [summary.totals.generated_tokens, summary.uptime_seconds],
    format: (rate) => `${rounded(rate)} tok/s`,
  },
  {
    title: "Time to first token",
    terms: ({ totals }) => [totals.first_token.seconds, totals.first_token.count],
    format: duration,
  },
  {
    title: "Inter-token latency",
    terms: ({ totals }) => [totals.inter_token.seconds, totals.inter_token.count],
    format: duration,
  },
  {
    title: "Cache hits",
    terms: ({ totals }) => [totals.cached_tokens, totals.prompt_tokens],
    format: percent,
    ceiling: 1,
  },
].map((plot) => ({ ...plot, figure: find("#plots").appendChild(copy("#plot")) }));

let summaries = [];

export function showPlots(now) {
  // Totals from another start of the router cannot be compared with these.
  const comparable = (old) => old.epoch === now.epoch && now.uptime_seconds - old.uptime_seconds <= WINDOW_SECONDS;
  summaries = [...summaries.filter(comparable), now];
  for (const plot of PLOTS) draw(plot, now);
}

/** NaN if nothing was measured between the two. */
function ratio(plot, from, to) {
  const [[above, below], [laterAbove, laterBelow]] = [plot.terms(from), plot.terms(to)];
  return (laterAbove - above) / (laterBelow - below);
}

function draw(plot, now) {
  const age = (summary) => now.uptime_seconds - summary.uptime_seconds;
  const span = Math.max(NARROWEST_SECONDS, age(summaries[0]));
  const place = (summary) => span - age(summary);
  const bars = summaries
    .slice(1)
    .map((to, index) => ({ left: place(summaries[index]), right: place(to), value: ratio(plot, summaries[index], to) }))
    .filter((bar) => Number.isFinite(bar.value));
  const peak = Math.max(...bars.map((bar) => bar.value));
  const top = plot.ceiling ?? (peak || 1);
  const outlines = bars.map(({ left, right, value }) => `M${left + GAP_SECONDS} 1V${1 - value / top}H${right}V1z`);
  find("svg", plot.figure).setAttribute("viewBox", `0 0 ${span} 1`);
  find("path", plot.figure).setAttribute("d", outlines.join(""));
  fill(plot.figure, {
    h2: plot.title,
    ".latest": bars.length ? plot.format(bars.at(-1).value) : "–",
    ".span": `last ${Math.ceil(age(summaries[0]))} s`,
    ".mean": bars.length ? `mean ${plot.format(ratio(plot, summaries[0], now))}` : "nothing measured yet",
    ".peak": bars.length ? `peak ${plot.format(peak)}` : "",
  });
}

// What each view draws in one panel, from that panel's results.

const MARKERS = [
  ["circle", "●"],
  ["square", "■"],
  ["diamond", "◆"],
  ["triangle-up", "▲"],
  ["triangle-down", "▼"],
  ["star", "★"],
  ["triangle-left", "◀"],
];
const looks = new Map(
  data.kernels.map((impl, index) => {
    const [symbol, glyph] = MARKERS[index % MARKERS.length];
    return [impl, { color: data.colours[index], symbol, glyph }];
  }),
);
const GREY = "#5c6775";

// Plotly reads its labels as markup.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const byKernel = (rows) =>
  [...groupBy(rows, (row) => row.impl)].sort(([a], [b]) => data.kernels.indexOf(a) - data.kernels.indexOf(b));
const lengthsOf = (rows) => [...new Set(rows.map((row) => row.seq_k))].sort((a, b) => a - b);
const geometricMean = (values) => Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
const extent = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);

function plot(target, traces, xaxis, yaxis, more = {}) {
  const axis = ({ title, ...rest }) => ({
    title: { text: title, standoff: 6 },
    gridcolor: "#edf0f4",
    zeroline: false,
    automargin: true,
    fixedrange: true,
    ...rest,
  });
  const layout = {
    font: { family: getComputedStyle(target).fontFamily, size: 11, color: GREY },
    margin: { l: 44, r: 14, t: 8, b: 30 },
    showlegend: false,
    hovermode: "closest",
    xaxis: axis(xaxis),
    yaxis: axis(yaxis),
    ...more,
  };
  const hovering = traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace }));
  Plotly.newPlot(target, hovering, layout, { displayModeBar: false, responsive: true });
}

// A logarithmic axis with about five round ticks.
function logAxis(title, values, spell = (value) => String(Number(value.toPrecision(3)))) {
  const [low, high] = extent(values).map((value, side) => value * (side ? 1.3 : 1 / 1.3));
  const rounds = [];
  if (spell === size) for (let power = 0; power < 60; power++) rounds.push(2 ** power);
  else {
    const steps = high / low > 300 ? [1] : high / low > 5 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
    for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++)
      rounds.push(...steps.map((step) => step * 10 ** power));
  }
  const inside = rounds.filter((value) => value >= low && value <= high);
  const tickvals = inside.filter((_, index) => index % Math.ceil(inside.length / 8) === 0);
  return {
    title,
    type: "log",
    range: [low, high].map(Math.log10),
    tickvals,
    ticktext: tickvals.map((value) => spell(value)),
  };
}

function lengthAxis(rows) {
  const lengths = lengthsOf(rows);
  const tickvals = lengths.filter((_, index) => index % Math.ceil(lengths.length / 9) === 0);
  return { title: "sequence length", type: "log", tickvals, ticktext: tickvals.map(tokens) };
}

// A measure is {name, unit, of, spell, log, modelled, floor}. `unit` and `of` also get the series.
function againstLength({ name, unit, of, spell = figure, log = false, modelled = () => false, floor }) {
  const usable = (value) => Number.isFinite(value) && (value > 0 || !log);
  const valueOf = (row) => of(row, data.series[row.series]);
  const hover = (row) =>
    `${label(row.impl)}: ${spell(valueOf(row))}` +
    (modelled(row) ? ", modelled" : "") +
    (row.status === "ok" ? "" : `, ${row.status}`) +
    (row.stale ? ", stale" : "");

  function line([impl, rows]) {
    const { color, symbol } = looks.get(impl);
    const marker = (row) => (row.status !== "ok" ? "x" : modelled(row) ? `${symbol}-open` : symbol);
    return {
      x: rows.map((row) => row.seq_k),
      y: rows.map(valueOf),
      hovertext: rows.map(hover),
      name: label(impl),
      mode: "lines+markers",
      line: { color, width: 2, dash: rows.some(modelled) ? "dash" : "solid" },
      marker: {
        color,
        symbol: rows.map(marker),
        size: rows.map((row) => (row.status === "ok" ? 6.5 : 12)),
        opacity: 1,
        line: { color, width: 1 },
      },
    };
  }

  function draw(target, rows, peers) {
    const source = rows.every(modelled) ? ", modelled" : rows.some(modelled) ? ", partly modelled" : "";
    const title = unit(data.series[rows[0].series]) + source;
    // Panels of one shape on several devices share their axes.
    const values = [...peers.map(valueOf), ...(floor ? peers.map(floor) : [])];
    const tick =
      spell === size ? size : (value) => (value < 1e-3 ? value.toExponential(0) : String(Number(value.toPrecision(3))));
    const scale = log ? logAxis(title, values, tick) : { title, range: [0, 1.08 * extent(values)[1] || 1] };
    const least = { mode: "lines", line: { color: GREY, width: 1.5, dash: "dot" } };
    if (lengthsOf(peers).length > 1) {
      const traces = byKernel(rows).map(line).reverse();
      if (floor) traces.unshift({ ...least, x: rows.map((row) => row.seq_k), y: rows.map(floor) });
      return plot(target, traces, lengthAxis(peers), scale, {
        hovermode: "x unified",
        legend: { traceorder: "reversed" },
      });
    }
    rows = byKernel(rows).map(([, [only]]) => only);
    const y = rows.map((_, index) => index);
    // A bar's length means nothing on a logarithmic axis.
    const form = log ? { mode: "markers" } : { type: "bar", orientation: "h", width: 0.55 };
    const marker = { color: rows.map((row) => looks.get(row.impl).color), ...(log && { size: 12 }) };
    const bars = { ...form, x: rows.map(valueOf), y, hovertext: rows.map(hover), marker };
    const names = rows.map(
      (row) => label(row.impl) + (row.status !== "ok" ? ` (${row.status})` : modelled(row) ? " (modelled)" : ""),
    );
    const traces = floor
      ? [bars, { ...least, x: [floor(rows[0]), floor(rows[0])], y: [-0.5, rows.length - 0.5] }]
      : [bars];
    const kernels = {
      tickvals: y,
      ticktext: names,
      range: [rows.length - 0.5, -0.5],
      showgrid: log,
      ticks: "outside",
      tickcolor: "#fff",
    };
    plot(target, traces, { ...scale, title: `${title}, at length ${tokens(rows[0].seq_k)}` }, kernels);
  }
  return { name, className: "plot", has: (row) => usable(valueOf(row)), draw };
}

function speedups(name, column, against) {
  function cell(row) {
    const ratio = row?.[column];
    if (!ratio)
      return element(
        "td",
        { className: row?.status ?? "" },
        ["oom", "wrong", "crashed", "timeout"].includes(row?.status) ? row.status : "–",
      );
    const strength = Math.min(1, Math.abs(Math.log2(ratio)) / 1.5) ** 0.75;
    const made = element("td", {}, ratio < 0.1 ? ratio.toPrecision(2) : times(ratio).slice(0, -1));
    made.style.background =
      ratio > 1 ? `rgba(0, 114, 178, ${0.62 * strength})` : `rgba(230, 140, 0, ${0.7 * strength})`;
    return made;
  }
  function draw(target, rows, peers, workload) {
    const lengths = lengthsOf(peers);
    const head = element(
      "tr",
      {},
      element("th", {}, `vs ${against(workload)}`),
      ...lengths.map((n) => element("th", {}, tokens(n))),
    );
    const body = byKernel(rows).map(([impl, own]) =>
      element("tr", {}, element("th", {}, impl), ...lengths.map((n) => cell(own.find((row) => row.seq_k === n)))),
    );
    target.append(
      element("table", { className: "speedups" }, element("thead", {}, head), element("tbody", {}, ...body)),
    );
  }
  return { name, className: "scrolls", has: (row) => looks.has(row.impl), draw };
}

function points(impl, rows, x, y, marker) {
  const { color, symbol } = looks.get(impl);
  const hovertext = rows.map(
    (row) => `${label(impl)} at ${tokens(row.seq_k)}<br>${label(data.series[row.series].label)}`,
  );
  return {
    x: rows.map(x),
    y: rows.map(y),
    hovertext,
    name: label(impl),
    mode: "markers",
    marker: { color, symbol, ...marker },
  };
}

function roofline(target, rows, peers, workload) {
  const intensity = (row) => row.tflops / row.tb_per_s;
  const [peak, terabytes] = [workload.peaks[rows[0].dtype], workload.bandwidth / 1e12];
  if (!peak || !terabytes)
    return target.append(element("p", { className: "empty" }, "No ceilings were measured here."));
  const ridge = peak / terabytes;
  const [low, high] = extent([...peers.map(intensity), ridge / 3, ridge * 3]);
  const x = [low / 1.3, ridge, high * 1.3];
  const roof = {
    x,
    y: x.map((value) => Math.min(peak, value * terabytes)),
    mode: "lines",
    line: { color: GREY, width: 2 },
  };
  const traces = byKernel(rows).map(([impl, own]) =>
    points(impl, own, intensity, (row) => row.tflops, { size: 7, opacity: 0.8 }),
  );
  const text = `${figure(peak)} TFLOP/s, ${figure(terabytes)} TB/s`;
  const annotations = [
    { x: Math.log10(ridge), y: Math.log10(peak), text, showarrow: false, xanchor: "left", yanchor: "bottom" },
  ];
  const heights = [...peers.map((row) => row.tflops), low * terabytes, peak * 1.1];
  plot(target, [roof, ...traces], logAxis("FLOPs per byte", [low, high]), logAxis("TFLOP/s", heights), { annotations });
}

function tradeoff(target, rows) {
  const best = new Map(
    [...groupBy(rows, (row) => row.case_id)].map(([id, same]) => [
      id,
      ["time_ms", "rmse"].map((name) => extent(same.map((row) => row[name]))[0]),
    ]),
  );
  const speed = (row) => best.get(row.case_id)[0] / row.time_ms;
  const error = (row) => row.rmse / best.get(row.case_id)[1];
  const means = byKernel(rows).map(([impl, own]) => {
    const [x, y] = [speed, error].map((measure) => geometricMean(own.map(measure)));
    const mean = points(
      impl,
      own.slice(0, 1),
      () => x,
      () => y,
      { size: 15, line: { color: "#fff", width: 1.5 } },
    );
    return { ...mean, hovertext: [`${label(impl)}: speed ${times(x)}, RMSE ${times(y)}`] };
  });
  const each = byKernel(rows).map(([impl, own]) => points(impl, own, speed, error, { size: 5, opacity: 0.35 }));
  plot(
    target,
    [...each, ...means],
    logAxis("speed / fastest", rows.map(speed)),
    logAxis("RMSE / least", rows.map(error)),
  );
}

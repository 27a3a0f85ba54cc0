// The layout of the report. Every value arrives as a JSON string, so a name or a note is never parsed as markup.
#let report = json(bytes(sys.inputs.report))
#let accent = rgb(report.accent)
#let muted = luma(85)
#let rule = 0.5pt + luma(175)
#let caption(body) = text(7.5pt, fill: muted, tracking: 0.3pt, upper(body))
#let field(name, value) = stack(spacing: 5pt, caption(name), value)

#set document(title: report.title)
#set text(font: report.fonts, size: 10pt, lang: "en")
#set page(
  paper: report.paper,
  margin: (x: 16mm, top: 14mm, bottom: 21mm),
  footer: context {
    set text(7.5pt, fill: muted)
    line(length: 100%, stroke: rule)
    v(-4pt)
    grid(
      columns: (1fr, auto),
      column-gutter: 8mm,
      report.footer,
      [#report.patient_id #h(2mm) Page #counter(page).display("1 of 1", both: true)],
    )
  },
)

#let summary = {
  grid(
    columns: (1fr, auto),
    column-gutter: 6mm,
    align: horizon,
    stack(
      spacing: 7pt,
      ..if report.organisation != "" { (text(10pt, fill: muted, report.organisation),) },
      text(18pt, weight: "bold", report.title),
    ),
    box(stroke: 1pt + accent, radius: 2pt, inset: 6pt, text(9pt, accent, weight: "bold", upper(report.status))),
  )
  v(-4pt)
  line(length: 100%, stroke: 1.2pt)
  grid(
    columns: (1.7fr, 1.2fr, 1fr),
    column-gutter: 5mm,
    row-gutter: 11pt,
    field("Patient", stack(
      spacing: 8pt,
      ..report.names.enumerate().map(((index, name)) => {
        if index == 0 { text(12pt, weight: "bold", name) } else { name }
      }),
    )),
    ..report.fields.map(((name, value)) => field(name, value)),
  )
  block(width: 100%, above: 15pt, fill: accent.lighten(93%), stroke: (left: 3pt + accent), inset: 11pt, {
    field("Conclusion", text(13pt, weight: "bold", report.conclusion.replace("; ", ";\n")))
    v(2pt)
    grid(
      columns: (1fr, 44mm),
      column-gutter: 5mm,
      field("Action", text(11pt, weight: "semibold", report.action)),
      if report.due_date != none { field("Due by", text(11pt, weight: "semibold", report.due_date)) },
    )
  })
}

#let eyes(image-height) = if report.eyes.len() > 0 {
  block(above: 15pt, breakable: false, grid(
    columns: report.eyes.map(_ => 1fr),
    column-gutter: 5mm,
    row-gutter: 7pt,
    ..report.eyes.map(eye => text(11pt, weight: "bold", eye.title)),
    ..report.eyes.map(eye => if eye.image != none {
      let photograph = image(bytes(eye.image), width: 100%, height: image-height, fit: "contain", alt: eye.title)
      block(fill: black, photograph)
    } else {
      block(width: 100%, height: image-height, fill: luma(240), align(center + horizon, text(muted, eye.placeholder)))
    }),
    ..report.eyes.map(eye => {
      text(weight: "semibold", eye.statements.first())
      for statement in eye.statements.slice(1) { linebreak() + statement }
      if eye.legend.len() > 0 {
        set text(8pt, fill: muted)
        block(above: 8pt, {
          [#eye.legend_title: ]
          for (name, colour) in eye.legend {
            box[#box(square(size: 6pt, fill: rgb(colour), stroke: 0.4pt)) #name]
            h(5pt, weak: true)
          }
        })
      }
    }),
  ))
}

#let closing = {
  v(4pt)
  line(length: 100%, stroke: rule)
  field("Read by", report.reader)
  if report.remarks.len() > 0 {
    v(2pt)
    caption("Remarks")
    for remark in report.remarks { block(above: 7pt, remark) }
  }
}

// The photographs shrink to keep a long note on one page. A longer note continues on a second page.
#layout(page-size => {
  let text-height = measure(summary + eyes(0mm) + closing, width: page-size.width).height
  let column-width = page-size.width / calc.max(report.eyes.len(), 1) - 2.5mm
  summary
  eyes(calc.max(35mm, calc.min(page-size.height - text-height - 3mm, column-width)))
  closing
})

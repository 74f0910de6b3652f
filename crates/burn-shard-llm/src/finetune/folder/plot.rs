use plotters::prelude::*;

use crate::StepMetrics;

/// More points than this are averaged in runs.
const MAX_POINTS: usize = 1000;
const BLUE: RGBColor = RGBColor(0, 114, 178);
const GREY: RGBColor = RGBColor(160, 160, 160);
const ORANGE: RGBColor = RGBColor(213, 94, 0);

/// An SVG of the losses by step, if there are any.
pub(super) fn losses(metrics: &[StepMetrics]) -> Option<String> {
    let series = |loss: fn(&StepMetrics) -> Option<f64>| {
        let point = |line: &StepMetrics| Some((line.step as f64, loss(line)?));
        let points = Vec::from_iter(metrics.iter().filter_map(point));
        let mean = |run: &[(f64, f64)]| {
            let count = run.len() as f64;
            run.iter().fold((0.0, 0.0), |mean, point| {
                (mean.0 + point.0 / count, mean.1 + point.1 / count)
            })
        };
        let run = points.len().div_ceil(MAX_POINTS).max(1);
        Vec::from_iter(points.chunks(run).map(mean))
    };
    let all = [
        ("training", BLUE, series(|line| line.loss)),
        ("perturbed", GREY, series(|line| line.perturbed_loss)),
        ("evaluation", ORANGE, series(|line| line.eval_loss)),
    ];
    let points = all.iter().flat_map(|(.., points)| points);
    let highest = points.map(|point| point.1).reduce(f64::max)?;
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (800, 450)).into_drawing_area();
        area.fill(&WHITE).ok()?;
        let steps = 0.0..metrics.last()?.step as f64;
        let losses = 0.0..1.05 * highest.max(1e-6);
        let mut builder = ChartBuilder::on(&area);
        builder
            .margin(20)
            .x_label_area_size(40)
            .y_label_area_size(50);
        let mut chart = builder.build_cartesian_2d(steps, losses).ok()?;
        let whole = |step: &f64| match step.fract() == 0.0 {
            true => step.to_string(),
            false => String::new(),
        };
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_label_formatter(&whole)
            .x_desc("step")
            .y_desc("loss")
            .draw()
            .ok()?;
        for (name, color, points) in all.into_iter().filter(|(.., points)| !points.is_empty()) {
            let style = color.stroke_width(2);
            let size = if points.len() < 50 { 2 } else { 0 };
            let line = chart
                .draw_series(LineSeries::new(points, style).point_size(size))
                .ok()?;
            line.label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .draw()
            .ok()?;
        area.present().ok()?;
    }
    Some(svg)
}

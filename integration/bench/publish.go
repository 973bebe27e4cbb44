package main

import (
	"cmp"
	"fmt"
	"html"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const endOfRow = "<!-- end of row -->"

// publish rewrites a row's part of the manual's page, and its chart.
func publish(docs string, row *rowResult, trials int) error {
	page := filepath.Join(docs, "performance.md")
	text, err := os.ReadFile(page)
	if err != nil {
		return err
	}
	start := fmt.Sprintf("<!-- row %s -->\n", row.Name)
	before, rest, _ := strings.Cut(string(text), start)
	_, after, found := strings.Cut(rest, endOfRow)
	if !found {
		return fmt.Errorf("%s has no place for the row: add %q and %q", page, start, endOfRow)
	}
	section := row.markdown(trials)
	if chart := row.chart(); chart != "" {
		name := filepath.Join("charts", row.Name+".svg")
		if err := os.MkdirAll(filepath.Join(docs, "charts"), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(docs, name), []byte(chart), 0o644); err != nil {
			return err
		}
		section += fmt.Sprintf("\n![%s](%s)\n", row.Name, name)
	}
	return os.WriteFile(page, []byte(before+start+section+endOfRow+after), 0o644)
}

func (r *rowResult) markdown(trials int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "`make bench BENCH='--rows %s --trials %d'`\n\n| Measure | Side | Median | Range | Ratio |\n|---|---|--:|--:|--:|\n", r.Name, trials)
	for _, c := range r.Measures {
		title := fmt.Sprintf("%s (%s)", c.Name, c.Unit)
		for i, s := range c.Sides {
			ratio, spread := "", ""
			if i > 0 {
				title = ""
			}
			if i > 0 && c.Sides[0].Median != 0 {
				ratio = figure(s.Ratio)
			}
			if s.Min != s.Max {
				spread = figure(s.Min) + " to " + figure(s.Max)
			}
			fmt.Fprintf(&out, "| %s | %s | %s | %s | %s |\n", title, s.Side, figure(s.Median), spread, ratio)
		}
	}
	if len(r.Targets) > 0 {
		out.WriteString("\n")
	}
	for _, t := range r.Targets {
		verdict := "**Missed**"
		if t.Met {
			verdict = "Met"
		}
		fmt.Fprintf(&out, "- %s: %s\n", verdict, t.Goal)
	}
	return out.String()
}

// chart draws the medians of each measure that has sides to compare, each on a scale from zero.
func (r *rowResult) chart() string {
	const width, labels, bars, line = 760, 330, 360, 20
	var body strings.Builder
	y := 0
	for _, c := range r.Measures {
		longest := slices.MaxFunc(c.Sides, func(a, b *series) int { return cmp.Compare(a.Median, b.Median) }).Median
		if len(c.Sides) < 2 || longest <= 0 {
			continue
		}
		y += line + 8
		fmt.Fprintf(&body, `<text x="8" y="%d" font-weight="bold">%s (%s)</text>`+"\n", y, html.EscapeString(c.Name), html.EscapeString(c.Unit))
		for _, s := range c.Sides {
			y += line
			colour, length := "#8c959f", max(1, bars*s.Median/longest)
			if strings.HasPrefix(s.Side, "crdbus") {
				colour = "#0969da"
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%d" y="%d" width="%.0f" height="14" fill="%s"/><text x="%.0f" y="%d">%s</text>`+"\n",
				labels-8, y, html.EscapeString(s.Side), labels, y-11, length, colour, labels+length+6, y, figure(s.Median))
		}
	}
	if y == 0 {
		return ""
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n"+
		`<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", width, y+line, body.String())
}

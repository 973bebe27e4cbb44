package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"text/tabwriter"
	"time"
)

// reportVersion numbers the JSON format.
const reportVersion = 1

type report struct {
	Version  int          `json:"version"`
	Started  time.Time    `json:"started"`
	Go       string       `json:"go"`
	Platform string       `json:"platform"`
	CPUs     int          `json:"cpus"`
	Trials   int          `json:"trials"`
	Small    bool         `json:"small"`
	Rows     []*rowResult `json:"rows"`
}

type rowResult struct {
	Name     string        `json:"name"`
	About    string        `json:"about"`
	Measures []*comparison `json:"measures"`
	Targets  []target      `json:"targets,omitempty"`
	Error    string        `json:"error,omitempty"`
}

type comparison struct {
	measure
	Sides []*series `json:"sides"`
}

type series struct {
	Side    string    `json:"side"`
	Samples []float64 `json:"samples"`
	Median  float64   `json:"median"`
	Min     float64   `json:"min"`
	Max     float64   `json:"max"`
	// Ratio is the median over the first side's, or zero if that is zero.
	Ratio float64 `json:"ratio"`
}

type target struct {
	Goal string `json:"goal"`
	Met  bool   `json:"met"`
}

func newReport(s settings) *report {
	return &report{
		Version: reportVersion, Started: time.Now().UTC(), Go: runtime.Version(), Platform: runtime.GOOS + "/" + runtime.GOARCH,
		CPUs: runtime.NumCPU(), Trials: s.trials, Small: s.small,
	}
}

func (r *report) write(path string) error {
	data, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(data, '\n'), 0o644)
}

func (r *rowResult) series(m measure, side string) *series {
	i := slices.IndexFunc(r.Measures, func(c *comparison) bool { return c.measure == m })
	if i < 0 {
		i, r.Measures = len(r.Measures), append(r.Measures, &comparison{measure: m})
	}
	c := r.Measures[i]
	if i = slices.IndexFunc(c.Sides, func(s *series) bool { return s.Side == side }); i < 0 {
		i, c.Sides = len(c.Sides), append(c.Sides, &series{Side: side})
	}
	return c.Sides[i]
}

func (r *rowResult) merge(other rowResult) {
	for _, c := range other.Measures {
		for _, s := range c.Sides {
			for _, sample := range s.Samples {
				r.series(c.measure, s.Side).add(sample)
			}
		}
	}
}

func (s *series) add(value float64) {
	s.Samples = append(s.Samples, value)
	sorted := slices.Sorted(slices.Values(s.Samples))
	last := len(sorted) - 1
	s.Min, s.Median, s.Max = sorted[0], (sorted[last/2]+sorted[(last+1)/2])/2, sorted[last]
}

// compare fills in the ratios.
func (r *rowResult) compare() {
	for _, c := range r.Measures {
		for _, s := range c.Sides {
			if first := c.Sides[0].Median; first != 0 {
				s.Ratio = s.Median / first
			}
		}
	}
}

func (r *rowResult) print(out io.Writer) {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, c := range r.Measures {
		fmt.Fprintf(table, "\n  %s (%s)\tmedian\tmin\tmax\tratio\n", c.Name, c.Unit)
		for _, s := range c.Sides {
			fmt.Fprintf(table, "    %s\t%s\t%s\t%s\t%.2f\n", s.Side, figure(s.Median), figure(s.Min), figure(s.Max), s.Ratio)
		}
	}
	_ = table.Flush()
	for _, t := range r.Targets {
		verdict := "MISSED"
		if t.Met {
			verdict = "met"
		}
		fmt.Fprintf(out, "\n  target %s: %s\n", verdict, t.Goal)
	}
}

// figure keeps about three significant digits, and never uses an exponent.
func figure(value float64) string {
	if value >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

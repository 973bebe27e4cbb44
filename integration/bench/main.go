// Bench measures crdbus beside its baselines, on a real cluster, in one run.
//
// Each row of the table is a file that calls register. A row gets a cluster of its own, runs its
// sides within each trial so that they meet the same load, and records what it measures.
package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/pflag"

	"github.com/crdbus/crdbus/integration/testbed"
)

// row is one question that the benchmarks answer.
type row struct {
	// name is what --rows selects by.
	name string
	// about says in one line what is measured, under what load.
	about string
	run   func(*bench)
}

var rows = map[string]row{}

// register adds a row. Call it from the init function of the row's file.
func register(r row) { rows[r.name] = r }

type settings struct {
	rows     []string
	trials   int
	small    bool
	jsonPath string
	docs     string
}

func main() {
	var s settings
	names := slices.Sorted(maps.Keys(rows))
	pflag.StringSliceVar(&s.rows, "rows", nil, "rows to run (default all): "+strings.Join(names, ", "))
	pflag.IntVar(&s.trials, "trials", 5, "trials of each row")
	pflag.BoolVar(&s.small, "small", false, "use small loads, to check that the rows work; the figures mean little")
	pflag.StringVar(&s.jsonPath, "json", "", "also write the results, with every sample, to this file")
	pflag.StringVar(&s.docs, "publish", "", "rewrite each row's table and chart in the manual in this folder, such as docs")
	pflag.Parse()
	if len(s.rows) == 0 {
		s.rows = names
	}

	if err := run(s); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(s settings) error {
	if s.trials < 1 {
		return errors.New("--trials must be at least 1")
	}
	for _, name := range s.rows {
		if _, known := rows[name]; !known {
			return fmt.Errorf("there is no row %q; --help lists them", name)
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	results := newReport(s)
	var failures error
	for _, name := range s.rows {
		result := &rowResult{Name: name, About: rows[name].about}
		fmt.Printf("\n%s: %s\n", name, result.About)
		err := testbed.Run(ctx, func(t testbed.T) { rows[name].run(&bench{T: t, settings: s, result: result}) })
		if err != nil {
			result.Error = err.Error()
			failures = errors.Join(failures, fmt.Errorf("%s: %w", name, err))
		}
		result.compare()
		result.print(os.Stdout)
		if err == nil && s.docs != "" {
			failures = errors.Join(failures, publish(s.docs, result, s.trials))
		}
		results.Rows = append(results.Rows, result)
		if ctx.Err() != nil {
			break
		}
	}
	if s.jsonPath != "" {
		failures = errors.Join(failures, results.write(s.jsonPath))
	}
	return failures
}

// Package program is the start-up that the operators which the benchmarks measure have in common.
package program

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/go-logr/logr"
	ctrl "sigs.k8s.io/controller-runtime"

	"github.com/crdbus/crdbus/integration/bench/load"
)

// Main decodes the program's one argument into spec, and calls run with a context that a signal ends.
// It exits if either fails.
func Main(spec any, run func(context.Context) error) {
	ctrl.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	err := json.Unmarshal([]byte(os.Args[1]), spec)
	if err == nil {
		err = run(ctrl.SetupSignalHandler())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Serve answers on an address until the program ends: with its stats at the root, and otherwise as
// http.DefaultServeMux does.
func Serve(address string, stats func() load.Stats) {
	http.HandleFunc("/{$}", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(stats()) })
	server := &http.Server{Addr: address, ReadHeaderTimeout: time.Minute}
	go func() { panic(server.ListenAndServe()) }()
}

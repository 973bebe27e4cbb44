package core_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/crdbus/crdbus/internal/protocol"
)

var update = flag.Bool("update", false, "rewrite the scenarios' expectations")

// A scenario is a file of commands, each followed by indented lines that say what came of it.
func TestScenarios(t *testing.T) {
	files, err := filepath.Glob("testdata/*.txt")
	if err != nil || len(files) == 0 {
		t.Fatalf("no scenarios: %v", err)
	}
	for _, file := range files {
		t.Run(strings.TrimSuffix(filepath.Base(file), ".txt"), func(t *testing.T) {
			want, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			got := play(t, string(want))
			if *update {
				if err := os.WriteFile(file, []byte(got), 0o600); err != nil {
					t.Fatal(err)
				}
			} else if diff := cmp.Diff(string(want), got); diff != "" {
				t.Errorf("(-want +got); review, then rerun with -update:\n%s", diff)
			}
		})
	}
}

func play(t *testing.T, scenario string) string {
	t.Helper()
	w := newWorld()
	var out strings.Builder
	defer func() {
		if t.Failed() {
			t.Logf("so far:\n%s", &out)
		}
	}()
	for line := range strings.Lines(scenario) {
		if strings.HasPrefix(line, " ") {
			continue
		}
		out.WriteString(line)
		if words := strings.Fields(line); len(words) > 0 && words[0] != "#" {
			w.command(t, words[0], words[1:])
			w.settle()
			w.saveHeld()
		}
		for _, said := range w.log {
			out.WriteString("  " + said + "\n")
		}
		w.log = nil
	}
	if err := checkOneAtATime(w.runs); err != nil {
		t.Error(err)
	}
	return out.String()
}

// options are a command's words of the form name or name=value.
type options map[string]string

func (o options) has(name string) bool {
	_, ok := o[name]
	return ok
}

func (o options) number(name string) int {
	n, _ := strconv.Atoi(o[name])
	return n
}

func (w *world) command(t *testing.T, verb string, args []string) {
	t.Helper()
	opts := options{}
	for _, arg := range args {
		name, value, _ := strings.Cut(arg, "=")
		opts[name] = value
	}
	switch verb {
	case "kind":
		w.changeKind(args[0], protocol.State(args[1]), opts.has("lost"))
	case "worker":
		w.addWorker(args[0], specOf(args[1], opts))
	case "edit":
		for name := range strings.SplitSeq(args[1], ",") {
			w.change(args[0], name, func(o *protocol.Object) { editObject(o, opts) }, opts.has("lost"))
		}
	case "delete":
		w.change(args[0], args[1], nil, opts.has("lost"))
	case "done", "failed", "parked", "terminal":
		w.report(t, verb, args[0], args[1], opts)
	case "wait":
		d, _ := time.ParseDuration(args[0])
		w.pass(d, w.saveHeld)
	case "silence", "resume":
		w.worker(args[0]).silent = verb == "silence"
	case "drop":
		w.dropRuns(w.worker(args[0]))
	case "redeclare":
		w.declare(w.worker(args[0]), specOf(args[1], opts))
	case "stop":
		w.worker(args[0]).stopped = true
		w.heartbeat(w.worker(args[0]), false)
	case "leave":
		w.leave(w.worker(args[0]))
	case "wake":
		for key := range strings.SplitSeq(args[1], ",") {
			w.core.Wake(protocol.Wakes{Controller: args[0], Wakes: []protocol.Wake{{Key: keyOf(key)}}, Keep: true})
		}
	case "fences":
		w.sayFences()
	case "why":
		for _, record := range w.explain(args[0]) {
			w.say("%s: %s", record.Controller, describe(record))
		}
	case "reconnect":
		w.worker(args[0]).reconnected = true
		w.heartbeat(w.worker(args[0]), false)
	case "kill":
		w.kill(w.worker(args[0]))
	case "cut-off", "rejoin":
		w.worker(args[0]).cutOff, w.worker(args[0]).reconnected = verb == "cut-off", true
	case "hang":
		w.running(t, args[0], args[1]).hangs = true
	case "write":
		w.running(t, args[0], args[1]).lease.StartWaiting()
	case "leader":
		w.changeLeaderBy(args[0])
		w.greet()
	case "pause-leader", "bus-away":
		d, _ := time.ParseDuration(args[0])
		w.standStill(d, verb == "bus-away")
	case "slow-api":
		w.rosterStalls = args[0] == "starts"
	case "problems":
		w.sayProblems()
	case "watcher":
		w.watcher.replace(watchStart(args[0]))
		w.pulse()
	case "catch-up":
		w.catchUp()
	case "wipe":
		w.wipeHeld()
	case "forget":
		answer := w.core.Forget(args[0])
		w.say("error %q, finalizers %v", answer.Error, answer.Finalizers)
	case "held":
		w.sayHeld()
	case "status":
		for _, c := range w.core.Status().Controllers {
			w.say("%s", strings.TrimSpace(fmt.Sprintf("%s is %s with %+v %s", c.Name, c.State, c.Keys, c.Message)))
		}
	default:
		t.Fatalf("unknown command %q", verb)
	}
}

func specOf(name string, opts options) protocol.Controller {
	spec := protocol.Controller{
		Name: name, Digest: opts["build"], Concurrency: max(1, opts.number("slots")), Limit: opts.number("limit"), Singleton: opts["singleton"],
	}
	for _, role := range []protocol.Role{protocol.For, protocol.Owns, protocol.Watches, protocol.Requires} {
		if kind := opts[strings.ToLower(string(role))]; kind != "" {
			routed := role == protocol.Watches || (opts.has("routed") && role != protocol.Requires)
			spec.Sources = append(spec.Sources, protocol.Source{Role: role, Ref: refTo(kind), RoutedByWorker: routed})
		}
	}
	spec.Finalizers = strings.Fields(opts["declares"])
	if opts.has("namespaces") {
		spec.Namespaces = strings.Split(opts["namespaces"], ",")
	}
	if opts.has("claims") {
		spec.Claim = &protocol.Claim{Path: claimPath, Values: strings.Split(opts["claims"], ",")}
	}
	return spec
}

func editObject(o *protocol.Object, opts options) {
	o.Deleting = opts.has("deleting")
	if kind, name, ok := strings.Cut(opts["owner"], "/"); ok {
		o.Owner = protocol.Owner{Group: "example.com", Kind: kind, Name: name, UID: "owner"}
	}
	if opts.has(targetLabel) {
		o.Labels = map[string]string{targetLabel: opts[targetLabel]}
	}
	if opts.has("provider") {
		o.Fields = map[string]string{claimPath: opts["provider"]}
	}
	if opts.has("finalizer") {
		o.Finalizers = strings.Fields(opts["finalizer"])
	}
}

func (w *world) report(t *testing.T, verb, id, key string, opts options) {
	t.Helper()
	report := protocol.Report{Finalizers: strings.Fields(opts["finalizer"]), NeedsFence: opts.has("needs-fence")}
	if verb != "done" {
		report.Outcome, report.Error = protocol.Outcome(verb), "oops"
	}
	report.After, _ = time.ParseDuration(opts["after"])
	report.BackoffCap, _ = time.ParseDuration(opts["cap"])
	if opts.has("missing") {
		report.Missing = []protocol.Ref{refTo(opts["missing"])}
	}
	if kind, name, ok := strings.Cut(opts["follows"], "/"); ok {
		report.Interests = []protocol.Interest{{Ref: refTo(kind), Names: []string{name}}}
	}
	w.finish(w.running(t, id, key), report)
	w.sendReports(w.worker(id), false)
}

func (w *world) running(t *testing.T, id, key string) *run {
	t.Helper()
	runs := w.worker(id).runs
	i := slices.IndexFunc(runs, func(r *run) bool { return r.Route == nil && r.Key == keyOf(key) && r.underWay() })
	if i < 0 {
		t.Fatalf("at %s, %s does not have %s", w.now.Sub(start), id, key)
	}
	return runs[i]
}

func (w *world) sayProblems() {
	for _, c := range w.core.Status().Controllers {
		w.say("%s is %s", c.Name, c.State)
		for _, problem := range c.Problems {
			w.say("%s: %s", problem.Reason, problem.Message)
		}
	}
}

func (w *world) sayHeld() {
	if len(w.heldKeys) == 0 {
		w.say("nothing")
	}
	for _, name := range slices.Sorted(maps.Keys(w.heldKeys)) {
		w.say("%s: %s", name, describe(w.heldKeys[name]))
	}
}

func describe(record protocol.KeyRecord) string {
	text := string(record.State)
	for _, ref := range slices.Concat(record.WaitsFor, record.Missing) {
		text += " on " + ref.Kind
	}
	for _, due := range []time.Time{record.RetryAt, record.TimerAt} {
		if !due.IsZero() {
			text += " until " + due.Sub(start).String()
		}
	}
	return text
}

// sayFences lists the fences that have been granted, each with its keys.
func (w *world) sayFences() {
	keys := map[protocol.Fence][]string{}
	for _, r := range w.runs {
		if r.Fence.Count > 0 {
			keys[r.Fence] = append(keys[r.Fence], keyText(r.Key))
		}
	}
	for _, fence := range slices.SortedFunc(maps.Keys(keys), protocol.Fence.Compare) {
		w.say("fence %d.%d: %s", fence.Epoch, fence.Count, strings.Join(keys[fence], " "))
	}
}

package inspect

import (
	"fmt"
	"strings"
	"time"
	"unicode"

	"github.com/xlab/treeprint"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Style says how to write for people.
type Style struct {
	Colour bool
	// Now is what ages are counted from.
	Now time.Time
}

// Tree draws each bus, its controllers, and their kinds.
func (s Style) Tree(report Report) string {
	var out strings.Builder
	for _, b := range report.Buses {
		tree := treeprint.NewWithRoot(columns("bus "+b.Lease) + "  " + s.state(string(b.State)) + detail(b.Message))
		empty := true
		for _, controller := range report.Controllers {
			if controller.Lease == b.Lease {
				s.addController(tree, controller)
				empty = false
			}
		}
		if empty && b.State == BusUp {
			tree.AddNode("no controller has joined yet")
		}
		out.WriteString(draw(tree))
	}
	return out.String()
}

// draw replaces treeprint's no-break spaces, which spoil a copied line.
func draw(tree treeprint.Tree) string { return strings.ReplaceAll(tree.String(), "\u00a0", " ") }

func (s Style) addController(tree treeprint.Tree, controller Controller) {
	heading := columns(controller.Name) + "  " + s.state(string(controller.State))
	status := controller.Status
	if status == nil {
		tree.AddNode(heading)
		return
	}
	if ready := meta.FindStatusCondition(status.Conditions, controllerstatus.ConditionReady); ready != nil && status.State != protocol.ControllerRunning {
		heading += " for " + s.age(ready.LastTransitionTime.Time)
	}
	keys := status.Keys
	branch := tree.AddBranch(fmt.Sprintf("%s  workers %d, held %d, queued %d, running %d, failing %d, timed %d",
		heading, status.Workers, status.Held, keys.Queued, keys.Running, keys.Retrying+keys.Failed, keys.Timed))
	if status.Message != "" {
		branch.AddNode(columns(status.Message))
	}
	s.addTroubles(branch, status.State, status.Problems)
	if controller.Leftovers != nil {
		addLeftovers(branch, *controller.Leftovers)
	}
	if keys.Unclaimed > 0 && status.Claim != nil {
		addRemedy(branch.AddBranch(s.state(string(protocol.KeyUnclaimed))+"  "+counted(keys.Unclaimed, "object")), unclaimedRemedy(*status).Action)
	}
	for _, use := range kindUses(*status) {
		line := columns(strings.Join(use.roles, ", "), use.GroupResource().String(), use.Version) + "  " +
			s.state(stateWithReason(use.Condition)) + " for " + s.age(use.Since.Time) + detail(use.Message)
		if use.optional {
			line += "; the controller works without it"
		}
		addRemedy(branch.AddBranch(line), use.remedy)
	}
	for _, failure := range status.Failures {
		branch.AddNode(s.state("Failing") + "  " + columns(failure.Key, counted(failure.Attempts, "attempt")) + detail(failure.Error))
	}
}

// addTroubles draws what is wrong with a controller as a whole, alike for status and why.
func (s Style) addTroubles(branch treeprint.Tree, state protocol.ControllerState, problems []protocol.Problem) {
	if remedy, ok := stateRemedy(state); ok {
		addRemedy(branch, remedy.Action)
	}
	for _, problem := range problems {
		addRemedy(branch.AddBranch(s.state(problem.Reason)+detail(problem.Message)), problem.Remedy)
	}
}

func addRemedy(node treeprint.Tree, action string) {
	if action != "" {
		node.AddNode("remedy: " + columns(action))
	}
}

func addLeftovers(branch treeprint.Tree, left Leftovers) {
	const most = 10
	if left.Error != "" {
		branch.AddNode(columns(left.Finalizer) + detail(left.Error))
		return
	}
	node := branch.AddBranch(columns(left.Finalizer) + ": " + counted(len(left.Objects), "object"))
	for _, key := range left.Objects[:min(len(left.Objects), most)] {
		node.AddNode(columns(key.String()))
	}
	if more := len(left.Objects) - most; more > 0 {
		node.AddNode(fmt.Sprintf("and %d more, which -o json lists", more))
	}
}

func (s Style) state(word string) string {
	const green, yellow, red = 32, 33, 31
	word = columns(word)
	if !s.Colour {
		return word
	}
	colour := red
	switch first, _, _ := strings.Cut(word, " "); first {
	case "Up", "Running", "Established", "Idle", "Queued", "Timed":
		colour = green
	case "Starting", "Waiting", "Absent", "Pending", "Terminating", "Unclaimed", "Held", "Parked":
		colour = yellow
	}
	return fmt.Sprintf("\x1b[%dm%s\x1b[0m", colour, word)
}

func (s Style) age(since time.Time) string { return duration.HumanDuration(max(s.Now.Sub(since), 0)) }

func stateWithReason(condition protocol.Condition) string {
	if condition.Reason == "" {
		return string(condition.State)
	}
	return fmt.Sprintf("%s (%s)", condition.State, condition.Reason)
}

// columns joins texts that anyone may have written into one line that a terminal only shows.
func columns(texts ...string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, strings.Join(texts, "  "))
}

func detail(message string) string {
	if message == "" {
		return ""
	}
	return ": " + columns(message)
}

func counted(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

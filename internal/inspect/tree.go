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
	if keys.Unclaimed > 0 {
		branch.AddNode(s.state(string(protocol.KeyUnclaimed)) + "  " + counted(keys.Unclaimed, "object"))
	}
	for _, remedy := range controller.Remedies {
		if remedy.Resource == "" {
			branch.AddNode("remedy: " + columns(remedy.Action))
		}
	}
	for _, kind := range status.Kinds {
		node := branch.AddBranch(columns(string(kind.Role), kind.GroupResource().String(), kind.Version) + "  " +
			s.state(stateWithReason(kind.Condition)) + " for " + s.age(kind.Since.Time) + detail(kind.Message))
		if action := kindRemedy(kind.KindID, kind.Condition); action != "" {
			node.AddNode("remedy: " + columns(action))
		}
	}
	for _, failure := range status.Failures {
		branch.AddNode(s.state("Failing") + "  " + columns(failure.Key, counted(failure.Attempts, "attempt")) + detail(failure.Error))
	}
}

func (s Style) state(word string) string {
	const green, yellow, red = 32, 33, 31
	if word = columns(word); !s.Colour {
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

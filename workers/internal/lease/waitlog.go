package lease

import (
	"log/slog"
	"strings"

	"github.com/crdbus/crdbus/internal/protocol"
)

// waitLog logs when a controller starts or stops waiting for kinds. Only the goroutine that sends
// heartbeats uses it.
type waitLog struct {
	catalog Catalog
	log     *slog.Logger
	// logged has, by controller, the missing kinds that the log last named.
	logged map[string]string
}

func (w *waitLog) update(controllers []Controller) {
	logged := make(map[string]string, len(controllers))
	for _, c := range controllers {
		name := c.Spec.Name
		missing, known := w.missingKinds(c.Spec)
		switch {
		case !known || missing == w.logged[name]:
			missing = w.logged[name]
		case missing == "":
			w.log.Info("its kinds are established", "controller", name)
		default:
			w.log.Info("waiting for kinds", "controller", name, "kinds", missing)
		}
		logged[name] = missing
	}
	w.logged = logged
}

// missingKinds names the kinds that gate a controller. That is not known while the watcher is away
// or is listing one of them, which happens at every start and is not worth a line.
func (w *waitLog) missingKinds(spec protocol.Controller) (_ string, known bool) {
	var missing []string
	for _, source := range spec.Sources {
		kind, _ := w.catalog.Lookup(source.Ref)
		if !source.Role.Gates() || kind.State.Usable() {
			continue
		}
		if kind.Reason == protocol.ReasonNoWatcher || kind.Reason == protocol.ReasonListing {
			return "", false
		}
		missing = append(missing, kind.GroupResource().String()+" ("+string(kind.Reason)+")")
	}
	return strings.Join(missing, ", "), true
}

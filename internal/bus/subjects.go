// Package bus carries package protocol's messages over NATS, and is the only place that spells a
// subject or a stream.
//
// It guarantees that any text is safe in a subject, that a malformed or newer message is counted
// and dropped, and that a reply of any size crosses a server with the stock payload limit.
package bus

import (
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Subjects that the active watcher serves.
const (
	SubjectCatalog = "crdbus.watcher.catalog"
	SubjectRead    = "crdbus.watcher.read"
	SubjectKeys    = "crdbus.watcher.keys"
	SubjectHistory = "crdbus.watcher.history"
	SubjectChanges = "crdbus.watcher.changes"
	SubjectFlush   = "crdbus.watcher.flush"
	SubjectIndex   = "crdbus.watcher.index"
)

// Subjects that the leading dispatcher serves.
const (
	SubjectHeartbeat = "crdbus.dispatcher.beat"
	SubjectReports   = "crdbus.dispatcher.reports"
	SubjectWake      = "crdbus.dispatcher.wake"
	SubjectForget    = "crdbus.dispatcher.forget"
	SubjectStatus    = "crdbus.inspect.status"
	SubjectExplain   = "crdbus.inspect.explain"
)

// Broadcasts, and wildcards over the subjects that carry a name.
const (
	SubjectDemand = "crdbus.demand"
	SubjectPulse  = "crdbus.pulse"
	SubjectHello  = "crdbus.hello"

	AllEvents       = eventsPrefix + ">"
	AllKinds        = kindsPrefix + ">"
	AllHeld         = heldPrefix + ">"
	AllWork         = "crdbus.work.>"
	AllRouting      = "crdbus.route.>"
	AllToDispatcher = "crdbus.dispatcher.*"
	AllInspection   = "crdbus.inspect.*"
)

const (
	watcherPrefix        = "crdbus.watcher."
	eventsPrefix         = "crdbus.events."
	kindsPrefix          = "crdbus.kinds."
	heldPrefix           = "crdbus.held."
	heldKeyPrefix        = heldPrefix + "key."
	heldControllerPrefix = heldPrefix + "controller."
	morePrefix           = "crdbus.more."
)

// EventSubject is where the feed carries one type of event for a kind.
func EventSubject(kind protocol.KindID, typ protocol.EventType) string {
	return eventsPrefix + kindTokens(kind) + "." + string(typ)
}

// FeedFilter matches every event of a resource, in any version.
func FeedFilter(group, resource string) string {
	return eventsPrefix + groupToken(group) + ".*." + token(resource) + ".*"
}

// KindSubject holds a kind's last record.
func KindSubject(kind protocol.KindID) string { return kindsPrefix + kindTokens(kind) }

// WorkSubject carries the keys of one kind that are leased to one worker.
func WorkSubject(kind protocol.KindID, worker string) string {
	return "crdbus.work." + kindTokens(kind) + "." + token(worker)
}

// RouteSubject carries one worker's routing tasks.
func RouteSubject(worker string) string { return "crdbus.route." + token(worker) }

// IsKindRecord reports whether a subject carries a KindEvent as the kind's last value.
func IsKindRecord(subject string) bool { return strings.HasPrefix(subject, kindsPrefix) }

// IsObjectEvent reports whether a subject carries an Event.
func IsObjectEvent(subject string) bool {
	return strings.HasPrefix(subject, eventsPrefix) && !strings.HasSuffix(subject, "."+string(protocol.Lifecycle))
}

func heldKeySubject(controller string, key protocol.Key) string {
	return heldKeyPrefix + token(controller) + "." + token(key.Namespace) + "." + token(key.Name)
}

func heldControllerSubject(controller string) string { return heldControllerPrefix + token(controller) }

func kindTokens(k protocol.KindID) string {
	return groupToken(k.Group) + "." + token(k.Version) + "." + token(k.Resource)
}

func groupToken(group string) string {
	if group == "" {
		return "core"
	}
	return token(group)
}

// maxToken keeps the longest subject far below the server's control line limit, which closes a
// connection for good.
const maxToken = 300

// token maps text to one subject token, and different texts to different tokens.
func token(text string) string {
	if text == "" {
		return "%"
	}
	var b strings.Builder
	for _, c := range []byte(text) {
		switch {
		case c == '.':
			b.WriteByte('_')
		case c == '-', 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9':
			b.WriteByte(c)
		default:
			fmt.Fprintf(&b, "%%%02X", c)
		}
	}
	if b.Len() > maxToken {
		return fmt.Sprintf("~%x", sha256.Sum256([]byte(text)))
	}
	return b.String()
}

package bus

import "slices"

// Permissions lists the subjects that one role may use. Everything else is refused.
type Permissions struct {
	Publish   []string `json:"publish"`
	Subscribe []string `json:"subscribe"`
}

// UserName is a role's NATS user, and the name in its certificate.
func UserName(role string) string { return "crdbus-" + role }

// RolePermissions returns what each role may do on a closed bus, by the name in Options.Role.
// Only the watcher writes the feed, only the dispatcher grants work and writes HELD, and a worker
// has no JetStream API at all.
func RolePermissions() map[string]Permissions {
	const (
		allToWatcher = watcherPrefix + "*"
		allChunks    = morePrefix + "*"
	)
	inbox := func(role string) string { return InboxPrefix(role) + ".>" }
	election := func(role string) string { return electionPrefix(role) + ">" }
	return map[string]Permissions{
		"watcher": {
			Publish: slices.Concat(
				[]string{AllEvents, AllKinds, SubjectPulse, election("watcher"), subjectFindDispatcher, inbox("dispatcher"), inbox("worker")},
				keepStream(StreamEvents), keepStream(StreamKinds)),
			Subscribe: []string{allToWatcher, SubjectDemand, AllKinds, allChunks, election("watcher"), inbox("watcher")},
		},
		"dispatcher": {
			Publish: slices.Concat(
				[]string{AllWork, AllRouting, allPings, AllHeld, SubjectHello, SubjectDemand, SubjectCatalog, SubjectKeys, SubjectHistory, allChunks},
				[]string{election("dispatcher"), inbox("watcher"), inbox("worker"), inbox("observer"), inbox("reader")},
				keepStream(StreamHeld), readStream(StreamHeld)),
			Subscribe: []string{AllEvents, AllKinds, SubjectPulse, AllToDispatcher, AllInspection, allChunks, election("dispatcher"), inbox("dispatcher")},
		},
		"worker": {
			Publish:   []string{allToWatcher, AllToDispatcher, AllInspection, allChunks, allPongs},
			Subscribe: []string{AllWork, AllRouting, allPings, AllKinds, SubjectPulse, SubjectHello, inbox("worker")},
		},
		"observer": {
			Publish:   []string{AllInspection, allChunks},
			Subscribe: []string{AllEvents, AllKinds, SubjectPulse, inbox("observer")},
		},
		// JetStream delivers to whichever subject it is asked to, so reading history takes more trust
		// than observing.
		"reader": {
			Publish: slices.Concat(
				[]string{AllInspection, allChunks, "$JS.API.INFO", "$JS.API.STREAM.NAMES"},
				readStream(StreamEvents), readStream(StreamKinds), readStream(StreamHeld)),
			Subscribe: []string{AllEvents, AllKinds, AllHeld, SubjectPulse, inbox("reader")},
		},
	}
}

func keepStream(name string) []string {
	return []string{
		"$JS.API.STREAM.INFO." + name, "$JS.API.STREAM.CREATE." + name,
		"$JS.API.STREAM.UPDATE." + name, "$JS.API.STREAM.PURGE." + name,
	}
}

func readStream(name string) []string {
	return []string{
		"$JS.API.STREAM.INFO." + name, "$JS.API.STREAM.MSG.GET." + name,
		"$JS.API.CONSUMER.CREATE." + name + ".>", "$JS.API.CONSUMER.INFO." + name + ".*",
		"$JS.API.CONSUMER.MSG.NEXT." + name + ".*", "$JS.API.CONSUMER.DELETE." + name + ".*",
		// The second form of each starts with a domain and an account.
		"$JS.ACK." + name + ".>", "$JS.ACK.*.*." + name + ".>", "$JS.FC." + name + ".>", "$JS.FC.*.*." + name + ".>",
	}
}

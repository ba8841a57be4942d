"""The supervision tree of a job. These actors do the I/O, and the policies in src/recovery decide.

JobSupervisor, in the controller       job.py, fleet.py    JobPolicy
├── HostSupervisor, on each host       host.py
├── LighthouseSupervisor               lighthouse.py       LighthousePolicy
│   └── LighthouseActor
└── ReplicaSupervisor, for each        replica.py          ReplicaPolicy
    └── TrainerActor, for each rank    trainer.py
"""
